"""`compress_kv`, which pools each group of tokens into one entry, and its back ends."""
