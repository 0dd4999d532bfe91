"""The indexer at the limits of its sizes, and the bound on its workspace."""

import itertools

import pytest
import torch

from cann_ops_tilelang import hisa_indexer
from tests.attention.hisa.calls import case_id, options, run
from tests.attention.hisa.inputs import (
    FP8,
    Inputs,
    bounds,
    causal,
    integers,
    normal,
    sample,
    scattered,
    with_scores,
)
from tests.attention.hisa.oracle import Oracle


def test_many_rows_on_many_keys(backend):
    rows, keys = backend.rows(4096), 200_000
    inputs = integers(causal(rows, keys), keys)
    Oracle(inputs).assert_equal(run(backend, inputs), sample(rows, 12))


@pytest.mark.large
def test_packed_sequences_over_many_chunks(backend):
    lengths = [1, 9001, 2048, 0, 12_345, 77]
    starts = itertools.accumulate([0, *lengths])
    windows = [(s, s + i + 1) for s, n in zip(starts, lengths, strict=False) for i in range(n)]
    inputs = integers(windows, sum(lengths), 128, 16, 64)
    out = run(backend, inputs)
    Oracle(inputs).assert_equal(out, sample(len(windows), 100))
    assert torch.equal(run(backend, inputs.rows(slice(3001, None))), out[3001:])


@pytest.mark.large
def test_offsets_past_32_bits(backend):
    """`q` has more than 2**31 elements, and so has the output."""
    kwargs = options(256, 128, 8191)
    inputs = integers(scattered(64, 40_000), 40_000, 256)
    copies = 2**31 // inputs.q.numel() + 2
    source = torch.arange(64, device=backend.device).repeat(copies)
    out = hisa_indexer(*inputs.to(backend.device).rows(source), **kwargs).unflatten(0, (-1, 64))
    Oracle(inputs, **kwargs).assert_equal(out[-1], sample(64, 8))
    assert (out == out[-1]).all()


@pytest.mark.large
@pytest.mark.parametrize("setting", [(128, 64, 2048), (32, 37, 333)], ids=case_id)
def test_the_most_keys(backend, setting):
    keys, kwargs = 2**24, options(*setting)
    tail = integers(scattered(8, 2**17), 2**17, setting[0], 32, 128)
    q, k, k_scale, weights, starts, ends = tail.to(backend.device)
    # Every earlier key scores zero.
    k = torch.nn.functional.pad(k.view(torch.uint8), (0, 0, keys - len(k), 0)).view(FP8)
    k_scale = torch.nn.functional.pad(k_scale, (keys - len(k_scale), 0))
    shift = keys - len(tail.k)
    out = hisa_indexer(q, k, k_scale, weights, starts + shift, ends + shift, **kwargs)
    Oracle(tail, **kwargs).assert_equal(out)

    # One row that sees every block: the best are planted, far apart.
    size, block_topk, topk = setting
    planted = torch.linspace(1, keys // size - 2, block_topk - 2).long()
    scores = torch.zeros(keys // size).index_fill(0, planted, 1).repeat_interleave(size)
    q, _, _, weights, _, _ = with_scores([(0, 0)], scores[:1], 32, 128)
    k.view(torch.uint8).fill_(torch.ones(()).to(FP8).view(torch.uint8).item())
    out = run(backend, Inputs(q, k, scores, weights, *bounds([(0, keys)])), **kwargs)
    assert out[0].tolist() == scores.nonzero().flatten()[:topk].tolist()


@pytest.mark.large
@pytest.mark.parametrize(
    ("rows", "keys", "setting", "widths"),
    [
        (40_000, 8192, (128, 64, 2048), (16, 64)),
        (8192, 131_072, (128, 64, 2048), (16, 64)),
        (6000, 2**21, (128, 64, 2048), (16, 64)),
        (2000, 2**21, (32, 1024, 8192), (16, 64)),
        (70_000, 2**21, (64, 2, 100), (16, 64)),
        (70_000, 2**21, (128, 64, 2048), (9, 32)),
    ],
)
def test_workspace_stays_under_256_mib(backend, rows, keys, setting, widths):
    inputs = normal(causal(rows, keys), keys, *widths).to(backend.device)
    memory = torch.get_device_module(backend.device)
    memory.reset_peak_memory_stats()
    before = memory.memory_allocated()
    out = hisa_indexer(*inputs, **options(*setting))
    assert memory.max_memory_allocated() - before - out.nbytes < 256 * 2**20
    Oracle(inputs, **options(*setting)).assert_well_formed(out, sample(rows))
