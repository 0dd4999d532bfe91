"""Offsets that are truncated, out of order or nonsense.

Under compute-sanitizer, these tests also check every access that such offsets lead to.
"""

import contextlib
import itertools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cann_ops_tilelang.attention.nsa import compress, native_sparse_attention, selected_attention
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import KERNEL, OPTIONS, SCHEDULES, SMALL, make_inputs, qkv
from tests.attention.nsa.layer import make_layer, tokens

TOKENS, KEYS = 200, 260
OFFSET = st.integers(-50, 300) | st.sampled_from([-(2**31), 2**31 - 1])
OFFSETS = st.lists(OFFSET, min_size=2, max_size=5)
both_schedules = pytest.mark.parametrize("schedule", SCHEDULES[:2])


def as_read(offsets, limit):
    return list(itertools.accumulate((min(max(each, 0), limit) for each in offsets), max))


def tensor(offsets, device):
    return torch.tensor(offsets, dtype=torch.int32, device=device)


@contextlib.contextmanager
def repeatable(*, poisoned):
    """If `poisoned`, whatever PyTorch allocates comes filled with NaN or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = poisoned
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.utils.deterministic.fill_uninitialized_memory = True


def first_blocks(device):
    return torch.arange(5, dtype=torch.int32, device=device).expand(2, TOKENS, 5)


def every_result(cu_seqlens, schedule):
    """Of each function and of the layer, with their gradients."""
    device = cu_seqlens.device.type
    inputs, layer = make_inputs(SMALL, TOKENS, device), make_layer(device, schedule=schedule)
    listed, x = first_blocks(device), tokens(TOKENS, layer)
    calls = [
        (lambda k: compress(k, cu_seqlens, **KERNEL), inputs[1:2]),
        (lambda *x: selected_attention(*x, listed, 32, cu_seqlens, schedule=schedule), inputs[:3]),
        (lambda *x: native_sparse_attention(*x, cu_seqlens, **OPTIONS, schedule=schedule), inputs),
        (lambda x: layer(x, cu_seqlens), [x]),
    ]
    results = [result for call in calls for result in oracle.with_gradients(*call)]
    return [*results, layer(x, cu_seqlens, layer.new_cache(len(cu_seqlens) - 1, TOKENS))]


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@both_schedules
@settings(max_examples=10)
@given(offsets=OFFSETS)
@example(offsets=[0, TOKENS + 30])
@example(offsets=[-30, 90, TOKENS])
@example(offsets=[0, 70, 150, -1, -1])
def test_property_offsets_are_clamped_and_never_fall(device, schedule, offsets):
    with repeatable(poisoned=True):
        got = every_result(tensor(offsets, device), schedule)
    with repeatable(poisoned=False):
        expected = every_result(tensor(as_read(offsets, TOKENS), device), schedule)
    assert_identical(got, expected)


@both_schedules
@settings(max_examples=15)
@given(pairs=st.lists(st.tuples(OFFSET, OFFSET), min_size=2, max_size=5))
@example(pairs=[(0, 0), (TOKENS, KEYS + 30)])
def test_property_so_are_those_of_cached_keys(device, schedule, pairs):
    inputs, listed = make_inputs(SMALL, TOKENS, device, KEYS), first_blocks(device)

    def results(queries, keys):
        cu_seqlens, rest = tensor(queries, device), {"cu_seqlens_k": tensor(keys, device)}
        return (
            selected_attention(*inputs[:3], listed, 32, cu_seqlens, **rest, schedule=schedule),
            native_sparse_attention(*inputs, cu_seqlens, **OPTIONS, **rest, schedule=schedule),
        )

    queries, keys = zip(*pairs, strict=True)
    with repeatable(poisoned=True):
        got = results(queries, keys)
    queries, keys = as_read(queries, TOKENS), as_read(keys, KEYS)
    assert_identical(got, results(queries, keys))
    rest = listed, 32, tensor(queries, device), None, tensor(keys, device)
    truth = oracle.selected(*(x.double() for x in inputs[:3]), *rest)
    oracle.assert_as_exact(got[0], truth, oracle.selected(*inputs[:3], *rest))


@both_schedules
@settings(max_examples=15)
@given(offsets=OFFSETS, cut=st.integers(1, TOKENS - 1))
@example(offsets=[0, TOKENS + 30], cut=TOKENS - 1)
def test_property_no_output_depends_on_a_later_token(device, schedule, offsets, cut):
    cu_seqlens, layer = tensor(offsets, device), make_layer(device, schedule=schedule)

    def outputs(x, q, k, v):
        listed, cache = first_blocks(device), layer.new_cache(len(offsets) - 1, TOKENS)
        selected = selected_attention(q, k, v, listed, 32, cu_seqlens, schedule=schedule)
        return [out[:cut] for out in (selected, layer(x, cu_seqlens), layer(x, cu_seqlens, cache))]

    before, other = (
        [tokens(TOKENS, layer, seed), *qkv(SMALL, TOKENS, device, seed=seed)] for seed in (0, 7)
    )
    after = [torch.cat((a[:cut], 4 * b[cut:])) for a, b in zip(before, other, strict=True)]
    assert_identical(outputs(*after), outputs(*before))


@both_schedules
def test_a_thousand_sequences_out_of_order(device, schedule):
    rng = torch.Generator().manual_seed(0)
    offsets = (torch.arange(1000) // 5 + torch.randint(-30, 9, (1000,), generator=rng)).tolist()
    rest = first_blocks(device), 32
    oracle.assert_matches(
        lambda *x: selected_attention(*x, *rest, tensor(offsets, device), schedule=schedule),
        lambda *x: oracle.selected(*x, *rest, tensor(sorted({*as_read(offsets, TOKENS)}), device)),
        qkv(SMALL, TOKENS, device),
    )
