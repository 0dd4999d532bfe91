"""`mhc_post`, which adds a layer's output to the streams and mixes them, and its back ends."""
