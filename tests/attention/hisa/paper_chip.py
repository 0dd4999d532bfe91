"""Records what the Ascend launchers ask of a chip, at sizes that nothing here could hold."""

import math

import torch

from cann_ops_tilelang._ascend.chip import Chip
from cann_ops_tilelang.attention.hisa.ascend import launcher as flat
from cann_ops_tilelang.attention.hisa.paged.ascend import launcher as paged
from tests.attention.hisa.inputs import FP8


class PaperChip(Chip):
    """Meta tensors have no values, so a launcher that read one would raise."""

    def __init__(self, monkeypatch):
        super().__init__(32, torch.device("meta"))
        self.sizes, self.programs = [], set()
        for launcher in (flat, paged):
            monkeypatch.setattr(launcher, "chip_of", lambda device: self)

    def empty(self, shape, dtype):
        self.sizes.append(math.prod(shape) * dtype.itemsize)
        return super().empty(shape, dtype)

    def build(self, program):
        self.programs.add(program)
        return lambda *args: None

    def flat(self, rows, keys, settings, heads=64, dim=128):
        out, q, weights = queries(rows, heads, dim, settings)
        k, windows = meta(FP8, keys, dim), meta(torch.int32, 2, rows)
        flat.hisa_indexer(out, q, k, meta(torch.float32, keys), weights, *windows, None, *settings)

    def paged(self, rows, requests, width, settings, heads=64, dim=128):
        out, q, weights = queries(rows, heads, dim, settings)
        cache = meta(torch.uint8, 2**20, settings.block_size, dim + 4)
        batch = (meta(torch.int32, *shape) for shape in ([requests, width], [requests + 1], [rows]))
        means = meta(torch.uint8, 2**20, dim + 16)
        options = settings.block_topk, settings.topk_tokens, True, None, settings.candidate_topk
        paged.hisa_indexer_paged(out, q, cache, weights, *batch, means, None, *options, False)


def meta(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def queries(rows, heads, dim, settings):
    out = meta(torch.int32, rows, settings.topk_tokens)
    return out, meta(FP8, rows, heads, dim), meta(torch.float32, rows, heads)
