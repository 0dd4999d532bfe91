"""`native_sparse_attention`: the three branches, the choice of blocks and the gated sum."""
