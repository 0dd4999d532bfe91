"""`selected_attention` and its gradients against dense masked attention."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang.attention.nsa import (
    selected_attention,
)
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import (
    BUILDS,
    RAGGED,
    SMALL,
    offsets,
    qkv,
    random_blocks,
)
from tests.attention.nsa.selected.checks import check_cached, check_random


@pytest.mark.parametrize("build", BUILDS, ids=str)
def test_ragged_batch(device, schedule, build):
    check_random(build, RAGGED, device, schedule)


@pytest.mark.large
@pytest.mark.parametrize("build", BUILDS, ids=str)
def test_long_ragged_batch(device, schedule, build):
    check_random(build, (1500, 3, 700), device, schedule, scale=0.2)


def test_float32_on_the_cpu():
    check_random(SMALL._replace(dtype=torch.float32), RAGGED, "cpu", "auto", scale=0.3)


def test_four_sequences_of_507(device, schedule):
    check_random(SMALL, [507] * 4, device, schedule)


@pytest.mark.parametrize("build", BUILDS[:3], ids=str)
@pytest.mark.parametrize(
    ("lengths", "key_lengths"),
    [([1], [257]), ([1], [512]), ([1, 0, 70, 3], [300, 9, 333, 3]), ([40, 2], [25, 0])],
)
def test_cached_keys(device, schedule, build, lengths, key_lengths):
    check_cached(build, lengths, key_lengths, device, schedule)


@settings(max_examples=15)
@given(lengths=st.lists(st.integers(0, 150), min_size=1, max_size=6), extra=st.integers(0, 200))
def test_property_any_lengths(device, schedule, lengths, extra):
    check_random(SMALL, lengths, device, schedule)
    check_cached(SMALL, lengths, [length + extra for length in lengths], device, schedule)


def test_strided_inputs_give_the_same_and_none_is_modified(device, schedule):
    cu_seqlens = offsets([90, 60], device)
    dense = [*qkv(SMALL, 150, device), random_blocks(SMALL, 150, cu_seqlens), cu_seqlens]
    strided = [torch.stack((x, x), -1)[..., 1] for x in dense]

    def run(q, k, v, listed, cu_seqlens):
        attend = lambda *x: selected_attention(*x, listed, 32, cu_seqlens, schedule=schedule)  # noqa: E731
        return oracle.with_gradients(attend, (q, k, v))

    torch.testing.assert_close(run(*strided), run(*dense))
    assert all(map(torch.equal, dense, strided))


@pytest.mark.parametrize("offset", [0, 2048])
def test_the_op_also_gives_the_log_sum_exp(device, schedule, offset):
    cu_seqlens, (q, k, v) = offsets([150], device), qkv(SMALL, 150, device)
    q[..., 0] = k[..., 0] = offset
    listed = random_blocks(SMALL, 150, cu_seqlens)
    arguments = q, k, v, listed, 32, cu_seqlens
    out, lse = torch.ops.cann_ops_tilelang.selected_attention(*arguments, None, schedule, None)
    ((_, _, position),) = oracle.spans(cu_seqlens)
    hidden = ~oracle.block_mask(listed, 32, position, 150).repeat_interleave(SMALL.group, 0)
    scores = torch.einsum("thd,shd->hts", q.double(), k.double().repeat_interleave(SMALL.group, 1))
    expected = (scores / 8).masked_fill(hidden, -math.inf).logsumexp(2).T / math.log(2)
    assert torch.equal(out, selected_attention(*arguments, schedule=schedule))
    torch.testing.assert_close(lse, expected.float(), rtol=1e-5, atol=1e-4)
