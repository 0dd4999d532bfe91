"""Arguments for `mhc_pre` and `mhc_post_pre`, by name, and gradients of their results."""

import torch

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# What each model passes to `make`.
VARIANTS = {
    "v4": {},
    "v4.1": {"given_pre": True},
    "hy_v4": {"gates": 2},
    "head": {"gates": 1, "norm": False},
}
PER_TOKEN = ("x", "residual", "post", "comb", "pre")


def make(
    leading,
    streams,
    channels,
    device="cpu",
    *,
    gates=3,
    norm=True,
    given_pre=False,
    fused=False,
    dtype=BF16,
    parameter_dtype=FP32,
    seed=0,
):
    """The tensors of `mhc_pre`, or if `fused` of `mhc_post_pre`, and a gradient for each result.

    The projection is of the order of 1, so that the gates are far from constant. `comb`'s bias
    favours a triangle, so that it is far from symmetric and Sinkhorn's rounds do not converge.
    """
    rng = torch.Generator().manual_seed(seed)
    rows = (streams, 2 * streams, streams * (streams + 2))[gates - 1]

    def normal(dtype, *shape, std=1.0, mean=0.0):
        return (torch.randn(shape, generator=rng) * std + mean).to(device, dtype)

    def by_token(dtype, *shape, **spread):
        return normal(dtype, *leading, *shape, **spread)

    tensors = {
        "residual": by_token(dtype, streams, channels, std=1.7),
        "weight": normal(
            parameter_dtype, rows, streams * channels, std=(streams * channels) ** -0.5
        ),
        "scale": torch.tensor([0.7, -1.1, 1.9][:gates]).to(device, parameter_dtype),
        "bias": normal(parameter_dtype, rows),
    }
    if gates == 3:
        tensors["bias"][2 * streams :] += 9 * torch.ones(streams, streams).triu().flatten().to(
            device
        )
    if norm:
        tensors["norm_weight"] = normal(parameter_dtype, channels, std=0.3, mean=1.0)
    if given_pre:
        tensors["pre"] = by_token(FP32, streams, std=0.3, mean=0.5)
    # As in a model, a gate's gradient is a sum over the channels, and so is larger than theirs.
    large = {"std": channels**0.5}
    grads = [
        by_token(dtype, channels),
        by_token(FP32, streams, **large) if gates > 1 else None,
        by_token(FP32, streams, streams, **large) if gates > 2 else None,
        by_token(FP32, streams, **large),
    ]
    if fused:
        tensors["x"], tensors["post"] = by_token(dtype, channels), by_token(FP32, streams)
        tensors["comb"] = by_token(FP32, streams, streams, std=0.5) if gates != 2 else None
        grads.insert(0, by_token(dtype, streams, channels))
    return tensors, grads
