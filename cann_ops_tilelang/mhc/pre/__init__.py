"""`mhc_pre`, which makes a layer's input and its gates from the streams, and `mhc_post_pre`."""
