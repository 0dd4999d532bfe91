"""`mhc_pre` and `mhc_post_pre` in one pass over the streams, on Hopper. Start at `kernel.py`."""
