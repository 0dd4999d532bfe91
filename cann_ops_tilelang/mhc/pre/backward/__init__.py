"""The backward pass that `mhc_pre` and `mhc_post_pre` share."""
