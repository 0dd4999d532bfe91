"""`sequence_offsets`: a row's picks are those of its sequence alone."""

import itertools

import pytest
import torch

from cann_ops_tilelang import hisa_indexer
from tests.attention.hisa.inputs import normal, scattered
from tests.attention.hisa.packed import OFFSETS, Packed, many
from tests.attention.hisa.paged.engine import EVERY_MODE, EVERY_SETTING, ODD_EXACT, PAGES_128, SMALL


@EVERY_MODE
@pytest.mark.parametrize("name", OFFSETS)
def test_any_offsets_match_the_oracle(backend, setting, name):
    for rows in (20, 1100) if backend.large else (12,):
        Packed(OFFSETS[name], 5000, rows, setting, backend.device).check()


@pytest.mark.large
@pytest.mark.parametrize("setting", [SMALL, ODD_EXACT, PAGES_128], ids=str)
def test_the_most_sequences(backend, setting):
    Packed(many(2**16 + 1, 60_000), 60_000, 20_000, setting, backend.device).check()


@EVERY_MODE
@pytest.mark.parametrize(("rows", "keys"), [(0, 500), (3, 0), (4, 1)])
def test_small_and_empty_shapes(backend, setting, rows, keys):
    Packed([0, 1, 500], keys, rows, setting, backend.device).check()


@EVERY_SETTING
def test_packed_equals_alone_on_random_values(backend, setting):
    lengths = [37, 2 * setting.reach + 777, 0, 1, 3 * setting.reach + 5, setting.reach + 1]
    offsets, rows = [0, *itertools.accumulate(lengths)], 700 if backend.large else 4
    own = [scattered(rows, length, seed) for seed, length in enumerate(lengths)]
    windows = [(a + at, b + at) for at, each in zip(offsets, own, strict=False) for a, b in each]
    inputs = normal(windows, offsets[-1], setting.heads, setting.dim).to(backend.device)
    strided = torch.tensor(offsets, dtype=torch.int32, device=backend.device).repeat_interleave(2)[
        ::2
    ]
    out = hisa_indexer(*inputs, strided, **setting.flat)

    for i, (first, last) in enumerate(itertools.pairwise(offsets)):
        part = slice(i * rows, (i + 1) * rows)
        q, k, k_scale, weights, starts, ends = inputs.rows(part)
        alone = q, k[first:last], k_scale[first:last], weights, starts - first, ends - first
        assert torch.equal(hisa_indexer(*alone, **setting.flat), out[part])
