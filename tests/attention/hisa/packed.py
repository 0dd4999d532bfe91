"""Inputs with `sequence_offsets`, and their check against the oracle."""

import bisect
import itertools
import random

import torch

from cann_ops_tilelang import hisa_indexer
from tests.attention.hisa.inputs import FP8, Inputs, bounds, integers, sample, scattered
from tests.attention.hisa.oracle import Oracle

LOW, HIGH = -(2**31), 2**31 - 1


class Packed:
    """Sequences of small integers, each with blocks of its own, and windows that cross them."""

    def __init__(self, offsets, keys, rows, setting, device, seed=0):
        self.setting, sizes = setting, (setting.page, setting.heads, setting.dim)
        inside = [min(max(offset, 0), keys) for offset in offsets]
        self.edges = [*itertools.accumulate([0, *inside, keys], max)]
        spans = [(a, b) for a, b in itertools.pairwise(self.edges) if a < b] or [(0, 0)]
        parts = [integers([], b - a, *sizes, seed + a) for a, b in spans]

        longest = sorted(spans, key=lambda span: span[0] - span[1])[: rows // 4]
        windows = [w for a, b in longest for w in [(a, HIGH), (a + 1, b - 1), (a - 1, b)]]
        self.windows = (windows + scattered(rows, keys, seed))[:rows]
        self.inputs = integers(self.windows, 0, *sizes, seed)._replace(
            k=torch.cat([part.k.view(torch.uint8) for part in parts]).view(FP8),
            k_scale=torch.cat([part.k_scale for part in parts]),
        )
        self.arguments = (
            *self.inputs.to(device),
            torch.tensor(offsets, dtype=torch.int32).to(device),
        )

    def check(self, out=None):
        out = hisa_indexer(*self.arguments, **self.setting.flat) if out is None else out
        for row in sample(len(out), 100):
            start, end = (min(max(edge, 0), self.edges[-1]) for edge in self.windows[row])
            after = min(bisect.bisect_right(self.edges, start), len(self.edges) - 1)
            first, last = self.edges[after - 1 : after + 1]
            q, k, k_scale, weights, _, _ = self.inputs.rows([row])
            window = bounds([(start - first, end - first)])
            alone = Inputs(q, k[first:last], k_scale[first:last], weights, *window)
            Oracle(alone, **self.setting.flat).assert_equal(out[row : row + 1])


def many(count, keys):
    """Most are short or empty, and a few of the last are long."""
    rng = random.Random(0)
    return [*sorted(rng.randrange(keys // 2) for _ in range(count - 2)), keys * 3 // 4 + 1, keys]


OFFSETS = {
    "plain": [0, 1001, 1064, 3333, 5000],
    "empty_sequences": [0, 0, 1001, 1001, 1001, 3333, 5000, 5000],
    "keys_before_and_after": [777, 2500],
    "one_entry": [1001],
    "padded": [0, 1001, 3333, 0, -1, 0],
    "descending": [3333, 1001, 0, 4100],
    "garbage": [LOW, 900, -7, 2001, 30, HIGH, 4000],
    "over_512": many(700, 5000),
}
