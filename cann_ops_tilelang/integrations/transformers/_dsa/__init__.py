"""`enable_dsa`: replaces the attention layers and indexers of the DSA models of transformers."""
