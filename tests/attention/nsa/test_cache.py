"""`NativeSparseAttention` with a cache."""

import contextlib
import importlib
import math

import pytest
import torch

from cann_ops_tilelang.attention.nsa.decode import prefill
from tests.attention.nsa.inputs import (
    SCHEDULES,
    offsets,
)
from tests.attention.nsa.layer import assert_same_rows, feed, make_layer, tokens


def dirty_cache(layer, sequences, max_length):
    """One whose every row holds NaN from an earlier use."""
    cache = layer.new_cache(sequences, max_length)
    x = tokens(sequences * max_length, layer).fill_(math.nan)
    layer(x, offsets([max_length] * sequences, x.device), cache)
    cache.reset()
    return cache


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("steps", "padding"),
    [
        pytest.param([(1, 1)] * 230, 0, id="token by token"),
        pytest.param(
            [(200, 0), (1, 3), (0, 0), (11, 12), (4, 177), (90, 1), (1, 1)], 2, id="chunks"
        ),
    ],
)
def test_decoding_matches_prefill(device, schedule, steps, padding):
    layer, lengths = make_layer(device, schedule=schedule), list(map(sum, zip(*steps, strict=True)))
    sequences = [tokens(length, layer, seed) for seed, length in enumerate(lengths)]
    cache = dirty_cache(layer, 2, max(lengths))
    decoded = feed(layer, cache, sequences, steps, padding)
    assert_same_rows(decoded, layer(torch.cat(sequences), offsets(lengths, device)))
    assert cache.lengths.tolist() == lengths
    assert not decoded.requires_grad


def test_a_full_sequence_gives_nan_until_it_is_reset_and_harms_no_other(device):
    layer = make_layer(device)
    cache, a, b = layer.new_cache(2, 50), tokens(60, layer), tokens(40, layer, seed=1)
    out = feed(layer, cache, [a, b], [(50, 30), (1, 5), (9, 5)])
    assert out[50:60].isnan().all()
    assert_same_rows(
        torch.cat((out[:50], out[60:])), layer(torch.cat((a[:50], b)), offsets([50, 40], device))
    )
    cache.reset([0])
    assert cache.lengths.tolist() == [0, 40]
    assert_same_rows(feed(layer, cache, [b, a], [(40, 0)]), out[60:])


@torch.library.custom_op("nsa_tests::may_fail", mutates_args=())
def may_fail(x: torch.Tensor, fails: torch.Tensor) -> torch.Tensor:
    """An op, so that it raises when a compiled graph runs."""
    if fails:
        raise torch.OutOfMemoryError("out of memory")
    return x.clone()


may_fail.register_fake(lambda x, fails: torch.empty_like(x))


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("counts", [(1, 1), (150, 30)], ids=["step", "chunk"])
@pytest.mark.parametrize(
    "place", ["attention", "o_proj", pytest.param("compiled o_proj", marks=pytest.mark.compiled)]
)
def test_a_call_that_raises_leaves_the_cache_as_it_was(device, monkeypatch, counts, place):
    layer, fails = make_layer(device), torch.tensor(False)
    layer.o_proj.register_forward_hook(lambda _, __, out: may_fail(out, fails))
    owner, name = prefill, "attend"
    if device == "cuda" and counts == (1, 1):
        owner, name = importlib.import_module(f"{prefill.__package__}.cuda.launcher"), "_decode"
    if place == "attention":
        attend = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (may_fail(fails, fails), attend(*args)))
    call = torch.compile(layer, fullgraph=True) if place.startswith("compiled") else layer

    sequences = [tokens(47 + count + 40, layer, seed) for seed, count in enumerate(counts)]
    steps = [(47, 47), counts, (40, 40)]
    expected = feed(layer, layer.new_cache(2, 300), sequences, steps)
    cache = layer.new_cache(2, 300)

    def twice(x, cu_seqlens, cache):
        if len(x) != sum(counts):
            return layer(x, cu_seqlens, cache)
        fails.fill_(True)
        with pytest.raises(torch.OutOfMemoryError):
            call(-x, cu_seqlens, cache)
        fails.fill_(False)
        assert cache.lengths.tolist() == [47, 47]
        return call(x, cu_seqlens, cache)

    assert_same_rows(feed(twice, cache, sequences, steps), expected)
    assert cache.lengths.tolist() == list(map(len, sequences))


@pytest.mark.cuda
def test_a_long_chunk_can_be_repeated_after_the_gpu_ran_out_of_memory(device):
    layer, count = make_layer(device), 32_768
    x, cu_seqlens = tokens(count, layer), offsets([count], device)
    cache, total = layer.new_cache(1, 2 * count), torch.cuda.mem_get_info()[1]
    expected, failures = layer(x, cu_seqlens, cache), 0
    cache.reset()
    try:
        for mib in range(8, 2048, 16):
            torch.cuda.empty_cache()
            allowed = torch.cuda.memory_reserved() + mib * 2**20
            torch.cuda.set_per_process_memory_fraction(allowed / total)
            with contextlib.suppress(torch.OutOfMemoryError):
                got = layer(x, cu_seqlens, cache)
                break
            failures += 1
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert failures > 3
    assert cache.lengths.tolist() == [count]
    assert torch.equal(got, expected)


def test_reset_takes_indices_or_a_mask(device):
    layer = make_layer(device)
    cache = layer.new_cache(4, 9)
    layer(tokens(10, layer), offsets([1, 2, 3, 4], device), cache)
    for sequences, lengths in [
        ([], [1, 2, 3, 4]),
        (cache.lengths == 2, [1, 0, 3, 4]),
        ((0, 3), [0, 0, 3, 0]),
        (None, [0, 0, 0, 0]),
    ]:
        cache.reset(sequences)
        assert cache.lengths.tolist() == lengths


def test_a_cache_from_inference_mode_works_outside_it(device):
    layer = make_layer(device)
    x, cu_seqlens = tokens(40, layer), offsets([40], device)
    with torch.inference_mode():
        cache = layer.new_cache(1, 64)
        expected = layer(x, cu_seqlens, cache)
    cache.reset()
    assert torch.equal(layer(x, cu_seqlens, cache), expected)


@pytest.mark.cuda
def test_a_step_allocates_little_beside_a_long_cache(device):
    layer = make_layer(device)
    step = tokens(2, layer), offsets([1, 1], device), layer.new_cache(2, 500_000)
    layer(*step)
    torch.cuda.reset_peak_memory_stats()
    layer(*step)
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert scratch < sum(rows.nbytes for rows in step[2]._rows) / 32
