"""The Ascend 950 kernels of `mhc_pre`'s backward pass. G is the gradient of `W r`.

    dots           a token's sums over its channels            vector cores
    gates          G, and each token's factors                 vector cores
    grad_streams   the gradients of the streams and the gains  both
    grad_weight    that of the weight                          cube cores
    sums           adds up parts of the small gradients        vector cores

The first four take the tokens in chunks, so that only `dots` reads the streams from GM. Every sum
has a fixed order. A call without a norm has gains of 1.
"""
