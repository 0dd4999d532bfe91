"""The Ascend 950 kernels of `mhc_post`, one for each pass, and their launcher."""
