"""Inputs of `compress_kv`."""

import itertools
from typing import NamedTuple

import torch

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Shape(NamedTuple):
    ratio: int
    overlap: bool
    width: int
    dtypes: tuple = BF16, BF16, FP32  # of the values, the gates and the bias, if there is one


CSA, INDEXER, HCA = Shape(4, True, 1024), Shape(4, True, 256), Shape(128, False, 512)
# Rows that no vector fits, and terms that don't divide among the threads.
ODD, MIXED = Shape(5, True, 38, (FP32, FP32)), Shape(11, False, 72, (FP16, FP32, BF16))


class Case(NamedTuple):
    values: torch.Tensor
    gates: torch.Tensor
    bias: torch.Tensor | None
    cu_seqlens: torch.Tensor
    ratio: int
    overlap: bool
    grad: torch.Tensor  # of the entries

    def call(self, op):
        options = {"bias": self.bias, "overlap": self.overlap}
        return op(self.values, self.gates, self.cu_seqlens, self.ratio, **options)

    def with_offsets(self, offsets):
        return self._replace(cu_seqlens=torch.tensor(offsets).int().to(self.values.device))


def make(shape, lengths, device="cpu", seed=0):
    ratio, overlap, width, dtypes = shape
    rng, tokens = torch.Generator().manual_seed(seed), sum(lengths)

    def normal(dtype, rows, columns=width, scale=1):
        return (scale * torch.randn(rows, columns, generator=rng)).to(dtype).to(device)

    values, gates = normal(dtypes[0], tokens), normal(dtypes[1], tokens, scale=2)
    bias = normal(dtypes[2], ratio) if dtypes[2:] else None
    grad = normal(dtypes[0], tokens // ratio, width // (1 + overlap))
    case = Case(values, gates, bias, None, ratio, overlap, grad)
    return case.with_offsets([0, *itertools.accumulate(lengths)])


def around_groups(ratio):
    """Sequences that end before, at and after the end of a group."""
    return [ratio - 1, ratio, 0, ratio + 1, 1, 3 * ratio - 1, 2 * ratio]
