"""`selected_attention`: causal attention to the blocks of keys that each query lists."""
