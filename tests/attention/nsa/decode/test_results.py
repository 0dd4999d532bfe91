"""The ops behind the layer's cache, on every build and against the definition."""

import pytest
import torch

from tests.attention.nsa import oracle
from tests.attention.nsa.decode.inputs import Cache
from tests.attention.nsa.inputs import (
    BUILDS,
    DEFAULT,
    offsets,
    qkv,
)
from tests.attention.nsa.oracle import rope

each_build = pytest.mark.parametrize("build", BUILDS, ids=str)


@each_build
def test_a_step_attends_to_the_best_blocks(device, build):
    lengths, counts = (0, 1, 126, 4100, 9, 767, 63), (1, 1, 3, 2, 0, 1, 2)
    cache = Cache(build, lengths, 4102, device, scale=0.2)
    cache.check_step(*qkv(build, sum(counts) + 2, device, seed=20), counts)


@pytest.mark.large
@each_build
def test_one_long_sequence(device, build):
    length = 131_072 if build == DEFAULT else 40_000
    Cache(build, [length - 1], length, device).check_step(*qkv(build, 1, device, seed=20), [1])


@pytest.mark.large
@pytest.mark.parametrize("counts", [[1] * 70, [0] * 69 + [204], [3] * 69 + [0]], ids=sum)
def test_many_sequences_on_both_sides_of_what_counts_as_a_step(device, counts):
    cache = Cache(DEFAULT, range(5, 2100, 30), 2400, device)
    cache.check_step(*qkv(DEFAULT, sum(counts), device, seed=20), counts)


@each_build
@pytest.mark.parametrize("theta", [None, 1e4])
def test_the_contents_do_not_depend_on_the_chunks(device, build, theta):
    steps = [(1, 140), (0, 0), (126, 1), (1, 0), (2, 115), (270, 1), (1, 1), (3, 127)]
    lengths = list(map(sum, zip(*steps, strict=True)))
    cache = Cache(build, [0, 0], max(lengths), device, theta)
    sequences = [qkv(build, length, device, seed=20 + length) for length in lengths]
    for counts in steps:
        spans = zip(sequences, cache.contents.lengths.tolist(), counts, strict=True)
        parts = [[x[at : at + count] for x in each] for each, at, count in spans]
        cache.extend(cache.arguments(*map(torch.cat, zip(*parts, strict=True)), counts))

    kernel = {name: cache.options[name] for name in ("kernel_size", "kernel_stride")}
    for sequence, (_, k, v) in enumerate(sequences):
        count = (len(k) - kernel["kernel_size"]) // kernel["kernel_stride"] + 1
        position, bounds = torch.arange(len(k), device=device), offsets([len(k)], device)

        def contents(
            k, v, k_weight, v_weight, shift, position=position, bounds=bounds, count=count
        ):
            k_entries = oracle.compress(k, bounds, k_weight, shift, **kernel)[:count]
            v_entries = oracle.compress(v, bounds, v_weight, **kernel)[:count]
            starts = position[:: kernel["kernel_stride"]][:count]
            return rope(k, position, theta), v, rope(k_entries, starts, theta), v_entries

        inputs = k, v, *cache.compression
        expected = zip(contents(*(x.double() for x in inputs)), contents(*inputs), strict=True)
        for rows, (truth, plain) in zip(cache.contents, expected, strict=False):
            oracle.assert_as_exact(rows[sequence, : len(truth)], truth, plain)
