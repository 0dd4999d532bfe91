"""The Ascend 950 kernels of `mhc_pre`'s forward pass, and what its backward pass shares with them.

    split     the weight as two BF16 parts                    vector cores
    project   W r and the sum of r², for each split of r      cube cores
    gates     m, pre, post and comb                           vector cores
    mix       x, and its norm                                 vector cores

The last three take the tokens in chunks, so that `mix` finds the streams in L2.
"""
