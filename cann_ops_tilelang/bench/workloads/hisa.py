"""The indexer as a benchmark workload."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from cann_ops_tilelang import hisa_indexer
from cann_ops_tilelang._torch.arguments import (
    require_integers,
    require_one_of,
    require_optional_integer,
    require_range,
)
from cann_ops_tilelang.attention.hisa import contract
from cann_ops_tilelang.attention.hisa.contract import DEFAULTS, Settings
from cann_ops_tilelang.attention.hisa.cuda.plan import Schedule
from cann_ops_tilelang.bench.peers.deep_gemm import deep_gemm_for
from cann_ops_tilelang.bench.peers.pytorch_hisa import Inputs, in_pytorch
from cann_ops_tilelang.bench.workload import Call
from cann_ops_tilelang.bench.workloads.pages import to_fp8


@dataclass(frozen=True)
class Hisa:
    """`sequences` packed sequences of `keys` tokens. The last `queries` of each ask, causally."""

    queries: int
    keys: int
    sequences: int = 1
    heads: int = 64
    dim: int = 128
    k_block_size: int = DEFAULTS.block_size
    block_topk: int | None = DEFAULTS.block_topk
    topk_tokens: int = DEFAULTS.topk_tokens
    # Keys that lie before the first sequence, and so move every window off the block grid.
    offset: int = 0
    equal_scores: bool = False
    candidate_topk: int | None = None
    # Two more inputs that are hard on a selection. In the first, the estimates rise too.
    rising_scores: bool = False
    mostly_zero_scores: bool = False

    def __post_init__(self) -> None:
        sizes = dataclasses.asdict(self)
        for name in ("equal_scores", "rising_scores", "mostly_zero_scores"):
            if not isinstance(flag := sizes.pop(name), bool):
                raise TypeError(f"{name} must be true or false, got {flag!r}")
        if self.equal_scores + self.rising_scores + self.mostly_zero_scores > 1:
            raise ValueError("only one of the fields that end in _scores may be true")
        for name in ("block_topk", "candidate_topk"):
            require_optional_integer(name, sizes.pop(name))
        require_integers(**sizes)
        require_range("offset", self.offset, 0, contract.MAX_KEYS - 1)
        require_range("keys", self.keys, 1, contract.MAX_KEYS - self.offset)
        require_range("queries", self.queries, 1, self.keys, " (the number of keys)")
        require_range(
            "sequences", self.sequences, 1, (contract.MAX_KEYS - self.offset) // self.keys
        )
        require_range("heads", self.heads, 1, contract.MAX_HEADS)
        require_one_of("dim", self.dim, contract.HEAD_DIMS)
        contract.check_settings(*self._settings)

    @property
    def _settings(self) -> Settings:
        return Settings(self.k_block_size, self.block_topk, self.topk_tokens, self.candidate_topk)

    @property
    def _all_rows(self) -> int:
        return self.sequences * self.queries

    @property
    def _all_keys(self) -> int:
        return self.offset + self.sequences * self.keys

    def _windows(self, device: torch.device) -> tuple[Tensor, Tensor]:
        row = torch.arange(self._all_rows, dtype=torch.int32, device=device)
        start = self.offset + row // self.queries * self.keys
        return start, start + self.keys - self.queries + row % self.queries + 1

    def inputs(self, device: torch.device) -> Inputs:
        rng = torch.Generator(device).manual_seed(0)
        normal = functools.partial(torch.randn, generator=rng, device=device, dtype=torch.bfloat16)
        distinct = 1 if self.equal_scores or self.rising_scores else self._all_keys
        k = normal(distinct, self.dim).expand(self._all_keys, -1)
        k_scale = torch.rand(distinct, generator=rng, device=device).expand(self._all_keys) + 0.5
        q = normal(self._all_rows, self.heads, self.dim)
        weights = normal(self._all_rows, self.heads).float()
        if self.rising_scores:
            q, k, weights = q.abs_(), k.abs(), weights.abs_()
            k_scale = torch.linspace(0.5, 1.5, self._all_keys, device=device)
        if self.mostly_zero_scores:
            k_scale *= torch.rand(self._all_keys, generator=rng, device=device) < 0.01
        return Inputs(to_fp8(q), to_fp8(k.contiguous()), k_scale, weights, *self._windows(device))

    def flops(self) -> int:
        """Those of the dot products with keys and pooled keys that decide something."""
        start, end = (bound.long() for bound in self._windows(torch.device("cpu")))
        visible = (end - 1) // self.k_block_size - start // self.k_block_size + 1
        dropped = (visible - (self.block_topk or visible)).clamp(min=0)
        candidates = end - start - dropped * self.k_block_size
        estimated = 0
        if self.candidate_topk is not None:
            long = candidates > self._settings.exact_keys
            estimated = int(candidates[long].sum())
            candidates[long] = self.candidate_topk
        scored = (visible - 2) * (dropped > 0) + candidates * (candidates > self.topk_tokens)
        return 2 * self.dim * (self.heads * int(scored.sum()) + estimated)

    def bytes(self) -> int:
        """The output and the windows; and the other inputs, unless nothing needs a score."""
        total = self._all_rows * (4 * self.topk_tokens + 8)
        if self.flops():
            total += (self._all_rows * self.heads + self._all_keys) * (self.dim + 4)
        return total

    def call(self, inputs: Inputs) -> Call:
        return lambda: hisa_indexer(
            *inputs,
            k_block_size=self.k_block_size,
            block_topk=self.block_topk,
            topk_tokens=self.topk_tokens,
            candidate_topk=self.candidate_topk,
        )

    def _scheduled(self, device: torch.device) -> bool:
        return device.type == "cuda" and self.block_topk is not None

    def configuration(self, device: torch.device) -> Mapping[str, int]:
        return Schedule()._asdict() if self._scheduled(device) else {}

    def tunings(self, inputs: Inputs) -> list[tuple[Mapping[str, int], Call]]:
        if not self._scheduled(inputs.q.device):
            return []
        from cann_ops_tilelang.attention.hisa.cuda import launcher

        schedules = itertools.starmap(
            Schedule, itertools.product((112, 224), (512, 1024, 2048), (32, 64, 128))
        )

        def launch(schedule: Schedule) -> Tensor:
            out = inputs.window_start.new_empty(self._all_rows, self.topk_tokens)
            launcher.hisa_indexer(out, *inputs, None, *self._settings, schedule)
            return out

        return [(each._asdict(), functools.partial(launch, each)) for each in schedules]

    def others(self, inputs: Inputs) -> dict[str, Call]:
        calls: dict[str, Call] = {"pytorch": lambda: self._in_pytorch(inputs)}
        if deep_gemm := deep_gemm_for(inputs.q):
            q, k, k_scale, weights, start, end = inputs
            calls["deep_gemm (scores only)"] = lambda: deep_gemm.fp8_mqa_logits(
                q, (k, k_scale), weights, start, end, False
            )
        return calls

    def _in_pytorch(self, inputs: Inputs) -> Tensor:
        """Without blocks it scores every key that it is given, so it gets a sequence at a time."""
        if self.block_topk is not None:
            return in_pytorch(inputs, self._settings)
        picks = []
        for sequence in range(self.sequences):
            rows = slice(sequence * self.queries, (sequence + 1) * self.queries)
            first = self.offset + sequence * self.keys
            keys = (tensor[first : first + self.keys] for tensor in (inputs.k, inputs.k_scale))
            windows = inputs.window_start[rows] - first, inputs.window_end[rows] - first
            alone = Inputs._make([inputs.q[rows], *keys, inputs.weights[rows], *windows])
            picks.append(in_pytorch(alone, self._settings))
        return torch.cat(picks)
