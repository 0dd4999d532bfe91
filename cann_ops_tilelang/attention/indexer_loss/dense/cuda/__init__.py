"""The CUDA kernels of `dense_indexer_loss`.

The work is cut into *tiles* of a row group of 64 queries by 128 keys. A GEMM takes one head of all
those queries, so a sum over heads stays within a thread, and any number of heads is as good as any
other. For each chunk of rows:

    plan_groups    finds each row group's tiles, and packs the groups into rounds
    transpose      lays out `weights`, and a given `lse`, by head
    teacher_lse    computes `lse` if none is given
    rounds         computes the rows' losses and the gradients, round by round
"""
