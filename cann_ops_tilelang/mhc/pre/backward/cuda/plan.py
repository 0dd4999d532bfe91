"""How the backward kernels divide their work."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang._cuda import VECTOR, has_large_sms, is_data_centre
from cann_ops_tilelang._cuda.workspace import Workspace
from cann_ops_tilelang._sizes import ceil_div

from .form import Factors, Form

GATES_THREADS = 32
TILE_TOKENS = 16
WARP_VECTORS = 8  # of a row, for each warp of `project`

# More are no faster on an H200.
_MOST_STAGES = 4
# A CTA reads its slice of the weight and writes its gradient, in the time of this many tokens.
_START_TOKENS = 100
# `sums` adds the splits one after the other, each in about the time of a token.
_SPLIT_TOKENS = 1
# If they also add `grad_streams`, this share of the SMs keeps memory busy. Otherwise it takes all.
_ADDING_SHARE = 0.85
# The tensor cores truncate as they accumulate, so the error of a split's sum grows with its length.
_MOST_SPLIT_TOKENS = 16_384
_WAVE_COUNTS = 8  # that are tried


class Tiling(NamedTuple):
    """The shape of a CTA of `project`, which has an SM to itself."""

    streams: int
    width: int  # the channels of a vector
    groups: int  # the warps for each stream
    stages: int

    @property
    def vectors(self) -> int:
        return WARP_VECTORS * self.groups

    @property
    def channels(self) -> int:
        return self.width * self.vectors

    @property
    def fetchers(self) -> int:
        return TILE_TOKENS * self.vectors

    @property
    def threads(self) -> int:
        return max(self.fetchers, 32 * self.streams * self.groups)


def tiling_for(form: Form, arch: str) -> Tiling:
    itemsize = 4 if form.dtype == "float32" else 2
    # A thread holds its channels of a quarter of the weight's rows, and of their gradients.
    width = VECTOR if itemsize == 2 and form.rows <= 24 else VECTOR // 2
    # With at most eight warps, a thread may have 255 registers.
    tiling = Tiling(form.streams, width, groups=2 if form.streams <= 4 else 1, stages=0)
    factors, norm_part = 4 * Factors.of(form).pitch, 4 * tiling.channels
    stage = form.staged_rows * tiling.channels * itemsize + factors
    kib = 227 if has_large_sms(arch) else 163 if is_data_centre(arch) else 99
    room = kib * 1024 // TILE_TOKENS - factors - norm_part
    return tiling._replace(stages=min(room // stage, _MOST_STAGES))


def splits_for(tokens: int, slices: int, sms: int, adds: bool) -> int:
    """The number of splits with which `project` is expected to finish first."""

    def time(splits: int) -> float:
        waves = ceil_div(slices * splits, sms)
        walks = waves * ceil_div(tokens, splits * TILE_TOKENS) * TILE_TOKENS
        streaming = max(walks * (_ADDING_SHARE if adds else 1), tokens * slices / sms)
        return streaming + waves * _START_TOKENS + splits * _SPLIT_TOKENS

    fewest, most = ceil_div(tokens, _MOST_SPLIT_TOKENS), ceil_div(tokens, TILE_TOKENS)
    first_wave = ceil_div(fewest * slices, sms)
    full = (waves * sms // slices for waves in range(first_wave, first_wave + _WAVE_COUNTS))
    return min((min(splits, most) for splits in full), key=time)


class Scratch(NamedTuple):
    grad_comb_logits: Tensor
    dots: Tensor
    factors: Tensor
    gate_parts: Tensor
    weight_parts: Tensor
    norm_parts: Tensor


class Plan(NamedTuple):
    splits: int
    workspace: Workspace[Scratch]


@functools.lru_cache(256)
def plan_for(form: Form, tokens: int, channels: int, arch: str, sms: int) -> Plan:
    tiling, fp32, wanted = tiling_for(form, arch), torch.float32, form.wanted
    splits = splits_for(tokens, ceil_div(channels, tiling.channels), sms, form.given.streams)
    gate_ctas = ceil_div(tokens, GATES_THREADS)
    workspace = Workspace(
        Scratch,
        grad_comb_logits=((form.streams, form.streams, tokens), fp32) if form.given.comb else None,
        dots=((tokens, form.dots), fp32) if form.runs_dots else None,
        factors=((tokens, Factors.of(form).length), fp32) if form.runs_project else None,
        gate_parts=((form.rows + form.gates, gate_ctas), fp32) if form.sums_gates else None,
        weight_parts=((splits, form.rows, form.streams, channels), fp32) if wanted.weight else None,
        norm_parts=((splits, channels), fp32) if wanted.norm_weight else None,
    )
    return Plan(splits, workspace)
