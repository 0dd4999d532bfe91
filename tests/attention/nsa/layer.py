"""A seeded layer and its tokens, and how the tests feed its cache."""

import torch

from cann_ops_tilelang.attention.nsa import (
    NativeSparseAttention,
)
from tests.attention.nsa.inputs import (
    OPTIONS,
    SMALL,
    normal,
    offsets,
)

HIDDEN = 48


def make_layer(device, dtype=None, **options):
    """On the CPU it is FP32, which makes those tests strict.

    Its weights and `tokens` have so few bits that the matmuls' sums are exact in any order. So a
    token has the same projections in a call of any size, and chooses the same blocks.
    """
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    dtype = dtype or (torch.float32 if device == "cpu" else SMALL.dtype)
    heads = SMALL.kv_heads * SMALL.group, SMALL.kv_heads, SMALL.dim
    layer = NativeSparseAttention(HIDDEN, *heads, **OPTIONS | {"rope_theta": 1e4} | options)
    with torch.no_grad():
        for seed, parameter in enumerate(layer.parameters()):
            noise = normal(*parameter.shape, like=(torch.float32, "cpu"), seed=seed)
            parameter.copy_((64 * noise / parameter.shape[1] ** 0.5).round() / 64)
    return layer.to(device, dtype)


def tokens(count, layer, seed=0):
    weight = layer.q_proj.weight
    return normal(count, HIDDEN, like=(weight.dtype, weight.device), seed=seed).mul(4).round() / 4


def assert_same_rows(got, expected):
    error = (got - expected).float().norm(dim=1) / expected.float().norm(dim=1)
    assert error.max() < (1e-4 if got.dtype == torch.float32 else 4 * torch.finfo(got.dtype).eps)


def feed(layer, cache, sequences, steps, padding=0):
    """Each sequence's outputs, when it arrives `steps[i][sequence]` tokens at a time."""
    outputs, done = [[] for _ in sequences], [0] * len(sequences)
    for counts in steps:
        parts = [x[at : at + n] for x, at, n in zip(sequences, done, counts, strict=True)]
        x = torch.cat([*parts, sequences[0][:padding]])
        *results, padded = layer(x, offsets(counts, x.device), cache).split([*counts, padding])
        assert not padded.any()
        for i, result in enumerate(results):
            outputs[i].append(result)
            done[i] += counts[i]
    return torch.cat([result for each in outputs for result in each])
