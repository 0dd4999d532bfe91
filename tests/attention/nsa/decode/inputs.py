"""A cache with random contents, and the arguments of the two ops that extend it."""

import itertools
import math

import torch

from cann_ops_tilelang.attention.nsa.contract import Settings
from cann_ops_tilelang.attention.nsa.decode.contract import INFO_COLUMNS, Contents
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import (
    normal,
    offsets,
    settings_of,
)

EXTEND = torch.ops.cann_ops_tilelang._nsa_extend
COMMIT = torch.ops.cann_ops_tilelang._nsa_commit


class Cache:
    """Sequences of some lengths with random contents, and NaN in every row that none has."""

    def __init__(self, build, lengths, max_length, device, theta=None, scale=None):
        self.build, self.max_length, self.theta, self.scale = build, max_length, theta, scale
        self.options, self.like = settings_of(build), (build.dtype, device)
        size, stride = self.options["kernel_size"], self.options["kernel_stride"]
        entries, row = -(-max_length // stride), (build.kv_heads, build.dim)
        counts = entries * stride, entries * stride, entries, entries, size
        self.contents = Contents(
            *(self.normal(len(lengths), count, *row, seed=i) for i, count in enumerate(counts)),
            torch.tensor(lengths, dtype=torch.int32, device=device),
        )
        for sequence, length in enumerate(lengths):
            known = max((length - size) // stride + 1, 0)
            for rows, end in zip(self.contents, (length, length, known, known), strict=False):
                rows[sequence, end:] = math.nan
        maps = self.normal(2, build.kv_heads, size * build.dim, build.dim, seed=7)
        position = self.normal(build.kv_heads, size, build.dim, seed=8)
        self.compression = *(maps / (size * build.dim) ** 0.5), position

    def normal(self, *shape, seed):
        return normal(*shape, like=self.like, seed=seed)

    def arguments(self, q, k, v, counts):
        gates = self.normal(*q.shape[:2], 3, seed=9)
        results = torch.empty_like(q), q.new_empty(len(q), INFO_COLUMNS, dtype=torch.int32)
        return (
            *(*results, q, k, v, gates, offsets(counts, q.device), *self.compression),
            *(*self.contents, self.max_length, list(Settings(**self.options))),
            *(self.theta, self.scale, "auto"),
        )

    def commit_arguments(self, out, token_info, _, k, *others):
        return out.flatten(1), token_info, k, *self.contents[-2:], self.max_length

    def extend(self, arguments):
        EXTEND(*arguments)
        COMMIT(*self.commit_arguments(*arguments))

    def check_step(self, q, k, v, counts):
        """Against attention to whatever the cache then holds."""
        lengths = [a + b for a, b in zip(self.contents.lengths.tolist(), counts, strict=True)]
        out, _, _, _, _, gates, *_ = arguments = self.arguments(q, k, v, counts)
        self.extend(arguments)
        assert self.contents.lengths.tolist() == lengths
        assert not out[sum(counts) :].any()
        options, stride = (
            self.options | {"softmax_scale": self.scale},
            self.options["kernel_stride"],
        )
        for sequence, (first, end) in enumerate(
            itertools.pairwise(offsets(counts, "cpu").tolist())
        ):
            if first == end:
                continue
            length, new = lengths[sequence], slice(first, end)
            ends = length, length, length // stride, length // stride
            held = [rows[sequence, :n] for rows, n in zip(self.contents, ends, strict=False)]
            bounds = offsets([end - first], q.device), offsets([length], q.device)
            ((_, keys, position),) = oracle.spans(*bounds)
            scores = oracle.block_scores(q[new], held[2], keys, position, options)
            picks = scores.argsort(dim=2, descending=True, stable=True)[..., : self.build.topk]
            truth, plain = (
                oracle.native(
                    *(x.to(dtype) for x in (q[new], *held, gates[new])),
                    *(bounds[0], picks, options, bounds[1]),
                )
                for dtype in (torch.float64, q.dtype)
            )
            oracle.assert_as_exact(out[new], truth, plain)
