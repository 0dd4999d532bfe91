"""One function that calls all the public ones, and its inputs."""

import torch

from cann_ops_tilelang.attention.nsa import (
    compress,
    native_sparse_attention,
    selected_attention,
)
from tests.attention.nsa.inputs import (
    KERNEL,
    OPTIONS,
    SMALL,
    make_inputs,
    offsets,
    random_blocks,
)


def whole(q, k, v, gates, listed, cu_seqlens, schedule="auto"):
    """Every public function."""
    entries = compress(k, cu_seqlens, **KERNEL), compress(v, cu_seqlens, **KERNEL)
    out = native_sparse_attention(
        q, k, v, *entries, gates, cu_seqlens, **OPTIONS, schedule=schedule
    )
    return torch.stack(
        (out, selected_attention(q, k, v, listed, 32, cu_seqlens, schedule=schedule))
    )


def draw(lengths, device):
    cu_seqlens, inputs = offsets(lengths, device), make_inputs(SMALL, sum(lengths), device)
    return [*inputs[:3], inputs[5]], random_blocks(SMALL, sum(lengths), cu_seqlens), cu_seqlens


def assert_close(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert a.dtype == b.dtype
        assert (a.float() - b.float()).norm() <= 4 * torch.finfo(SMALL.dtype).eps * b.float().norm()
