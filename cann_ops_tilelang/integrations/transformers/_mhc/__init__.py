"""`enable_mhc`: replaces the hyper-connections of transformers, and the layers around them."""
