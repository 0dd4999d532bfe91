"""Compares `selected_attention` with dense masked attention."""

from cann_ops_tilelang.attention.nsa import (
    selected_attention,
)
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import (
    offsets,
    qkv,
    random_blocks,
)


def check(build, inputs, listed, cu_seqlens, schedule, scale=None):
    rest = listed, build.block_size, cu_seqlens, scale
    oracle.assert_matches(
        lambda *x: selected_attention(*x, *rest, schedule=schedule),
        lambda *x: oracle.selected(*x, *rest),
        inputs,
    )


def check_random(build, lengths, device, schedule, scale=None):
    cu_seqlens, tokens = offsets(lengths, device), sum(lengths)
    listed = random_blocks(build, tokens, cu_seqlens)
    check(build, qkv(build, tokens, device), listed, cu_seqlens, schedule, scale)


def check_cached(build, lengths, key_lengths, device, schedule):
    cu_seqlens, cu_seqlens_k = offsets(lengths, device), offsets(key_lengths, device)
    inputs = qkv(build, sum(lengths), device, sum(key_lengths))
    rest = (
        random_blocks(build, sum(lengths), cu_seqlens, cu_seqlens_k),
        build.block_size,
        cu_seqlens,
    )
    oracle.assert_as_exact(
        selected_attention(*inputs, *rest, schedule=schedule, cu_seqlens_k=cu_seqlens_k),
        oracle.selected(*(x.double() for x in inputs), *rest, None, cu_seqlens_k),
        oracle.selected(*inputs, *rest, None, cu_seqlens_k),
    )
