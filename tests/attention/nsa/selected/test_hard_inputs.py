"""`selected_attention` on large scores, odd lists of blocks, NaN and empty rows."""

import pytest
import torch

from cann_ops_tilelang.attention.nsa import (
    selected_attention,
)
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import (
    BUILDS,
    SMALL,
    Build,
    offsets,
    qkv,
    random_blocks,
)
from tests.attention.nsa.selected.checks import check


@pytest.mark.parametrize("build", [SMALL, Build(1, 128, torch.float16, 128, 3, 3)], ids=str)
@pytest.mark.parametrize("factor", [4, 40])
def test_float16_with_large_scores(device, schedule, build, factor):
    cu_seqlens = offsets([128], device)
    q, k, v = qkv(build, 128, device)
    check(build, (factor * q, k, v), random_blocks(build, 128, cu_seqlens), cu_seqlens, schedule)


def test_scores_that_rise_steadily(device, schedule):
    """Each tile lifts the maximum by less than the kernels let it drift before they rescale."""
    cu_seqlens = offsets([400], device)
    q, k, v = qkv(SMALL, 400, device)
    q[..., 0], k[..., 0] = 8, torch.arange(400, device=device)[:, None] / 8 - 40
    check(SMALL, (q, k, v), random_blocks(SMALL, 400, cu_seqlens), cu_seqlens, schedule)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("build", BUILDS[:3], ids=str)
def test_negative_future_and_repeated_blocks_are_skipped(device, schedule, build, dtype):
    limits = torch.iinfo(dtype)
    values = [0, 1, 2, 3, 4, 9, -1, -2, 2**25, 2**26 + 1, 2**30, limits.min, limits.max]
    values += [2**32] * (dtype == torch.int64)
    rng = torch.Generator().manual_seed(0)
    draws = torch.randint(len(values), (build.kv_heads, 300, build.topk), generator=rng)
    listed = torch.tensor(values, dtype=dtype)[draws].to(device)
    check(build, qkv(build, 300, device), listed, offsets([200, 100], device), schedule)


def test_rows_without_a_key_or_a_sequence_are_zero(device, schedule):
    cu_seqlens = torch.tensor([5, 80, 150], dtype=torch.int32, device=device)
    listed = torch.zeros(SMALL.kv_heads, 200, SMALL.topk, dtype=torch.int32, device=device)
    listed[:, 80:150] = -1
    out, *grads = oracle.with_gradients(
        lambda *x: selected_attention(*x, listed, 32, cu_seqlens, schedule=schedule),
        qkv(SMALL, 200, device),
    )
    assert out[5:80].any(2).all()
    for result in (out, *grads):
        assert not result[:5].any()
        assert not result[80:].any()


def test_a_sequence_is_safe_from_its_neighbours_nans(device, schedule):
    cu_seqlens = offsets([45, 70, 45], device)
    listed, inputs = random_blocks(SMALL, 160, cu_seqlens), qkv(SMALL, 160, device)
    for x in inputs:
        x[:45], x[115:] = torch.nan, torch.nan
    results = oracle.with_gradients(
        lambda *x: selected_attention(*x, listed, 32, cu_seqlens, schedule=schedule), inputs
    )
    assert all(result[45:115].isfinite().all() for result in results)


@pytest.mark.parametrize("key_lengths", [None, [5]])
def test_no_tokens(device, key_lengths):
    q, k, v = qkv(SMALL, 0, device, sum(key_lengths or []))
    listed = torch.zeros(SMALL.kv_heads, 0, SMALL.topk, dtype=torch.int32, device=device)
    cached = key_lengths and offsets(key_lengths, device)
    out = selected_attention(
        q.requires_grad_(), k, v, listed, 32, offsets([0], device), cu_seqlens_k=cached
    )
    assert out.shape == q.shape
    if cached is None:
        assert torch.autograd.grad(out.sum(), q)[0].shape == q.shape
