"""`enable_xattention`: registers XAttention with the attention interface of transformers."""
