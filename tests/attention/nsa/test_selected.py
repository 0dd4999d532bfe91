"""`selected_attention` against dense masked attention."""

import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang.attention.nsa import selected_attention
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import (
    BUILDS,
    DEFAULT,
    RAGGED,
    SCHEDULES,
    SMALL,
    Build,
    offsets,
    qkv,
    random_blocks,
)


@pytest.fixture(params=SCHEDULES)
def schedule(request):
    return request.param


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


@pytest.mark.parametrize("build", BUILDS[:3], ids=str)
@pytest.mark.parametrize(
    ("lengths", "key_lengths"),
    [([1], [257]), ([1], [512]), ([1, 0, 70, 3], [300, 9, 333, 3]), ([40, 2], [25, 0])],
)
def test_cached_keys(device, schedule, build, lengths, key_lengths):
    check_cached(build, lengths, key_lengths, device, schedule)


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


@pytest.mark.parametrize("build", BUILDS[:2], ids=str)
def test_the_log_sum_exp_has_a_gradient(device, schedule, build):
    """Through it, two halves of each list merge into the whole."""
    cu_seqlens = offsets([300], device)
    listed = random_blocks(build, 300, cu_seqlens)

    def merged(q, k, v):
        parts = [
            torch.ops.cann_ops_tilelang.selected_attention(
                q, k, v, half, build.block_size, cu_seqlens, None, schedule, None
            )
            for half in (listed.where(listed % 2 == odd, -1) for odd in (0, 1))
        ]
        weights = (torch.stack([lse for _, lse in parts]) * math.log(2)).softmax(0)
        return (torch.stack([out for out, _ in parts]) * weights[..., None]).sum(0).to(q.dtype)

    def whole(q, k, v):
        return oracle.selected(q, k, v, listed, build.block_size, cu_seqlens)

    oracle.assert_matches(merged, whole, qkv(build, 300, device))


@pytest.mark.cuda
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("build", BUILDS[:3], ids=str)
def test_many_chunks(device, schedule, build):
    check_random(build, (700, 1, 299), device, schedule)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.cuda
@pytest.mark.usefixtures("deterministic")
def test_deterministic_algorithms_repeat_bit_for_bit(device, schedule):
    cu_seqlens = offsets([6000], device)
    listed, inputs = random_blocks(DEFAULT, 6000, cu_seqlens), qkv(DEFAULT, 6000, device)
    attend = functools.partial(
        selected_attention,
        block_indices=listed,
        block_size=64,
        cu_seqlens=cu_seqlens,
        schedule=schedule,
    )
    first, *others = (oracle.with_gradients(attend, inputs) for _ in range(4))
    assert all(all(map(torch.equal, first, other)) for other in others)
    torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, oracle.with_gradients(attend, inputs), atol=1e-3, rtol=1e-2)


@pytest.mark.cuda
@pytest.mark.parametrize("schedule", ["nsa", "fsa"])
def test_offsets_beyond_32_bits(device, schedule):
    """The last sequence lies past 2**31 elements of `q`, and must give what it gives alone."""
    build, tokens, tail = Build(16, kv_heads=4), 262_208, 200
    alone = offsets([tail], device)
    listed, inputs = random_blocks(build, tail, alone), qkv(build, tail, device)

    def after_a_long_one(*inputs):
        padded = [torch.nn.functional.pad(x, (0, 0, 0, 0, tokens - tail, 0)) for x in inputs]
        blocks = torch.nn.functional.pad(listed, (0, 0, tokens - tail, 0))
        cu_seqlens = offsets([tokens - tail, tail], device)
        return selected_attention(*padded, blocks, 64, cu_seqlens, schedule=schedule)[
            -tail:
        ].clone()

    oracle.assert_matches(
        after_a_long_one, lambda *x: oracle.selected(*x, listed, 64, alone), inputs
    )
