"""Compares `native_sparse_attention` with its definition."""

import torch

from cann_ops_tilelang.attention.nsa import (
    native_sparse_attention,
)
from tests.attention.nsa import oracle

NAMES = "q k v k_compressed v_compressed gates"


def picks_of(inputs, cu_seqlens, options, cu_seqlens_k=None):
    """The blocks that the op chooses. A rounded tie would otherwise look like a wrong output."""
    order = "kernel_size kernel_stride block_size topk init_blocks local_blocks window_size"
    values = [options[name] for name in order.split()]
    op = torch.ops.cann_ops_tilelang._nsa_attention
    return op(
        *inputs, cu_seqlens, cu_seqlens_k, None, values, options.get("softmax_scale"), "auto"
    )[3]


def check(inputs, cu_seqlens, options, schedule="auto"):
    picks = picks_of(inputs, cu_seqlens, options)
    oracle.assert_best_blocks(picks, inputs[0], inputs[3], cu_seqlens, options)
    oracle.assert_matches(
        lambda *x: native_sparse_attention(*x, cu_seqlens, **options, schedule=schedule),
        lambda *x: oracle.native(*x, cu_seqlens, picks, options),
        inputs,
        NAMES,
    )


def check_cached(inputs, cu_seqlens, cu_seqlens_k, options, schedule):
    picks = picks_of(inputs, cu_seqlens, options, cu_seqlens_k)
    oracle.assert_best_blocks(picks, inputs[0], inputs[3], cu_seqlens, options, cu_seqlens_k)
    oracle.assert_as_exact(
        native_sparse_attention(
            *inputs, cu_seqlens, **options, schedule=schedule, cu_seqlens_k=cu_seqlens_k
        ),
        oracle.native(*(x.double() for x in inputs), cu_seqlens, picks, options, cu_seqlens_k),
        oracle.native(*inputs, cu_seqlens, picks, options, cu_seqlens_k),
    )
