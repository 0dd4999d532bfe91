"""XAttention's CUDA kernels, and their launcher.

    the one-call estimate      block_masses -> block_sums -> choose_blocks
    the three-stage estimate   scores -> row_stats -> normalise -> choose_blocks
    block-sparse attention     attention

`block_masses` and `scores` are two epilogues of `strided_gemm`.
"""
