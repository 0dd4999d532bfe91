import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang.attention.xattention import (
    find_blocks_chunked,
    flat_group_gemm_fuse_reshape,
    merge_softmax_stats,
    softmax_compute_partial_stats,
    softmax_normalize_and_block_sum,
    xattn_estimate,
)
from cann_ops_tilelang.attention.xattention.agreement import Comparison, density, estimate_in_stages
from tests.attention.xattention import oracle
from tests.attention.xattention.oracle import states
from tests.levels import up_to_level

BF16, FP16 = torch.bfloat16, torch.float16


def normal(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize(
    ("dtype", "dim", "stride"), [(BF16, 64, 8), (FP16, 128, 4), (BF16, 64, 16)], ids=str
)
@pytest.mark.parametrize("chunk_start", [None, 0, 140, -150, -(2**40), 2**40])
def test_scores_of_small_integers_are_exact(device, dtype, dim, stride, chunk_start):
    for rows, columns in [(0.3, 0.4), (128, 256), (300.5, 522.25)]:
        lengths = int(rows * stride), int(columns * stride)
        q, k, _ = (x.round() for x in states(device, *lengths, dim=dim, dtype=dtype, batch=2))
        causal, expected = chunk_start is not None, oracle.strided_scores(q, k, stride)
        if causal:
            expected.masked_fill_(oracle.future(expected, chunk_start), 0)
        scores = flat_group_gemm_fuse_reshape(q, k, stride, chunk_start or 0, 0, causal)
        assert scores.dtype == torch.float32
        assert torch.equal(scores.double(), expected)


@settings(max_examples=40)
@given(
    rows=st.integers(1, 150),
    columns=st.integers(0, 1200),
    size=st.sampled_from([4, 8, 16, 32]),
    chunk_start=st.integers(0, 1300),
    kv_offset=st.integers(0, 300),
    real_rows=st.integers(-5, 160),
    causal=st.booleans(),
)
def test_property_statistics_and_sums_follow_the_definition(
    device, rows, columns, size, chunk_start, kv_offset, real_rows, causal
):
    scores = normal(device, 2, 3, rows, columns) * 10
    hidden = oracle.future(scores, chunk_start, kv_offset) & causal
    logits = (scores.double() * 0.25).masked_fill(hidden, -math.inf)
    scores.masked_fill_(hidden, math.nan)
    place = {"chunk_start": chunk_start, "kv_offset": kv_offset, "is_causal": causal}

    maxima, totals = softmax_compute_partial_stats(scores, size, 4096, 0.25, **place)
    expected = torch.nn.functional.pad(logits, (0, 1), value=-math.inf).amax(-1)
    assert torch.equal(maxima.double(), expected)
    oracle.assert_sums(totals, (logits - expected[..., None]).exp2().nan_to_num(0).sum(-1))

    sums = softmax_normalize_and_block_sum(
        scores, maxima, totals, size, 4096, real_q_len=chunk_start + real_rows, scale=0.25, **place
    )
    shares = (logits * math.log(2)).softmax(-1).nan_to_num(0)
    shares[:, :, max(real_rows, 0) :] = 0
    oracle.assert_sums(sums, oracle.tile_sums(shares, size))


@pytest.mark.parametrize("container", [list, tuple, torch.stack])
def test_merging(device, container):
    never = -math.inf
    m = torch.tensor([[1, never, never, 500], [3, 2, never, -500]], device=device)
    totals = torch.tensor([[4.0, 0, 0, 7], [2, 5, 0, 9]], device=device)
    chunks = (container(list(x[:, None, None])) for x in (m, totals))
    maxima, totals = merge_softmax_stats(*chunks)
    assert maxima.tolist() == [[[3, 2, never, 500]]]
    assert totals.tolist() == [[[3, 5, 0, 7]]]


def test_narrow_and_strided_matrices_are_accepted(device):
    scores = normal(device, 1, 2, 64, 40).bfloat16().mT
    for function in (
        lambda x: softmax_compute_partial_stats(x, 16, 1, 0.5)[1],
        lambda x: find_blocks_chunked(x.abs(), 24, 0.5),
    ):
        assert torch.equal(function(scores), function(scores.float().contiguous()))


def kept(mask):
    return [row.nonzero().flatten().tolist() for row in mask.cpu().flatten(0, 2)]


@settings(max_examples=80)
@given(
    blocks=st.integers(1, 140),
    first=st.none() | st.integers(0, 140),
    levels=st.sampled_from([1, 2, 5, 10_000]),
    threshold=st.sampled_from([0, 0.25, 0.5, 0.8, 0.9, 1]),
    count=st.none() | st.integers(0, 150),
    future_is_zero=st.booleans(),
)
def test_property_blocks_join_in_order_with_ties_to_the_lower(
    device, blocks, first, levels, threshold, count, future_is_zero
):
    sums = (normal(device, 1, 2, 5, blocks).sigmoid() * levels).floor()
    if future_is_zero and first is not None:
        sums.tril_(first)
    mask = find_blocks_chunked(sums, first or 0, threshold, count, causal=first is not None)
    assert kept(mask) == [
        oracle.chosen(row, None if first is None else first + index % 5, threshold, count)
        for index, row in enumerate(sums.flatten(0, 2).tolist())
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 2, 3]),
        ({"decoding": True}, [0, 2, 3]),
        ({"mode": "prefill"}, [0, 2, 3]),
        ({"mode": "decode", "decoding": True}, [0, 2, 3]),
        ({"mode": "prefill", "decoding": True}, [0, 1, 2, 3, 4]),
        ({"mode": "decode"}, [0, 1, 2, 3]),
        ({"mode": "decode", "causal": False}, [0, 1, 2, 3, 4]),
        ({"causal": False}, [2]),
        ({"threshold": None, "num_to_choose": 2, "causal": False}, [1, 2]),
    ],
    ids=str,
)
def test_modes(device, options, expected):
    sums = torch.tensor([[[[1.0, 2, 6, 1, 0]]]], device=device)
    assert kept(find_blocks_chunked(sums, 3, **{"threshold": 0.5} | options)) == [expected]


def as_existing_callers_do(q, k, chunk_size, block_size=128, stride=8, threshold=0.9):
    """Pads to whole chunks, visits the future's chunks too, and slices the results afterwards."""
    length, size, step = q.shape[2], block_size // stride, chunk_size // stride
    q, k = (torch.nn.functional.pad(x, (0, 0, 0, -length % chunk_size)) for x in (q, k))
    scale = math.log2(math.e) / (math.sqrt(q.shape[3]) * stride)
    real_rows = math.ceil(length / stride)
    all_sums, masks = [], []
    for i, queries in enumerate(q.split(chunk_size, 2)):
        start = i * step
        scores = [
            flat_group_gemm_fuse_reshape(queries, keys, stride, start, start + step, False)
            for keys in k.split(chunk_size, 2)
        ]
        stats = [
            softmax_compute_partial_stats(a, size, 4096, scale, start, j * step, True)
            for j, a in enumerate(scores)
        ]
        m, z = merge_softmax_stats([m for m, _ in stats], [z for _, z in stats])
        parts = [
            softmax_normalize_and_block_sum(
                a, m, z, size, 4096, start, real_rows, scale, j * step, True
            )
            for j, a in enumerate(scores)
        ]
        all_sums.append(torch.cat(parts, -1))
        masks.append(find_blocks_chunked(all_sums[-1], start // size, threshold, mode="prefill"))
    blocks = math.ceil(length / block_size)
    return [torch.cat(x, 2)[:, :, :blocks, :blocks] for x in (all_sums, masks)]


def assert_agreement(staged, whole):
    torch.testing.assert_close(staged[0], whole[0], rtol=1e-5, atol=1e-30)
    comparison = Comparison.of(staged[1], whole[1])
    assert comparison.agrees, comparison


@pytest.mark.parametrize(("length", "chunk_size"), [(3001, 1024), (4096, 2048), (700, 1024)])
@pytest.mark.parametrize(("block_size", "stride"), [(128, 8), (128, 16)])
def test_existing_callers_get_the_one_call_mask(device, length, chunk_size, block_size, stride):
    q, k, _ = states(device, length)
    staged = as_existing_callers_do(q, k, chunk_size, block_size, stride)
    oracle.assert_estimate(staged, q, k, block_size, stride)
    assert_agreement(staged, xattn_estimate(q, k, block_size, stride))


@pytest.mark.parametrize("chunk_size", [128, 1024, 2**30])
def test_unpadded_chunks_of_the_last_positions_agree_too(device, chunk_size):
    q, k, _ = states(device, 777, 777 + 640)
    assert_agreement(estimate_in_stages(q, k, 128, 8, 0.9, chunk_size), xattn_estimate(q, k))


@pytest.mark.large
@pytest.mark.parametrize("chunk_size", [1024, 2048, 4096, 8192, 16_384])
@pytest.mark.parametrize("length", up_to_level([20_001], [65_536]))
@pytest.mark.parametrize("contrast", [0, 0.6])
def test_the_two_forms_agree_on_long_prompts(device, length, chunk_size, contrast):
    q, k, _ = states(device, length, heads=(8, 2), dim=128, contrast=contrast)
    assert_agreement(as_existing_callers_do(q, k, chunk_size), xattn_estimate(q, k))


def test_density_counts_causal_blocks_only():
    mask = torch.tensor([[[[1, 0, 1], [1, 0, 1]]]]).bool()
    assert density(mask) == 3 / 5
    other = mask.clone()
    other[0, 0, 1, 1] = True
    assert Comparison.of(mask, other) == Comparison((3 / 5, 4 / 5), 1, 6)
    assert Comparison((0.5, 0.5), 9, 10_000).agrees
    assert not Comparison((0.5, 0.5), 10, 10_000).agrees
    assert not Comparison((0.5, 0.500002), 2, 10**6).agrees
