"""The forward pass's ring of stages in shared memory, and the barriers that guard it.

A *work item* is a query, a group of its heads, and every `splits`-th tile of the query's list. It
passes through the ring as *steps*, one to a stage: first its queries, and then each tile of keys.

The PV warps are the producer of a stage (`producer.py`), and the QK warps are its consumer
(`consumer.py`). These hand it back with the probabilities in it, for the PV warps to multiply.
"""

from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import panels
from cann_ops_tilelang._cuda.barriers import FIRST_FREE_BARRIER, NamedBarrier
from cann_ops_tilelang._cuda.mma import TensorCores
from cann_ops_tilelang._cuda.panels import PANEL, Tile
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize, widen
from cann_ops_tilelang.attention.mla.cuda.keys import ROPE_PANEL
from cann_ops_tilelang.attention.mla.cuda.plan import Shape
from cann_ops_tilelang.attention.mla.formats import KEY_DIM, CacheFormat

QK_THREADS = 128
# `Ring.steps` holds this for a tile of keys, and for a step of queries the number of their work
# item. A number past the last work item tells the CTA to end.
KEYS = -1


def pv_threads(shape: Shape) -> int:
    """The PV warps come first in the CTA."""
    return 4 * shape.keys


def pv_teams(shape: Shape) -> int:
    """With WGMMA, each of two warpgroups has its own columns, so one fetches as one multiplies."""
    return 2 if shape.uses_wgmma else 1


@dataclass(frozen=True)
class WorkItems:
    """Neighbouring CTAs get the head groups of one list, so that L2 serves all from one read."""

    tokens: Expr
    heads: Expr
    group_heads: Expr  # a multiple of 16, which may leave some of the kernel's rows empty
    groups: Expr
    splits: Expr

    @property
    def count(self) -> Expr:
        return self.tokens * self.groups * self.splits

    def decode(self, item: Expr) -> tuple[Expr, Expr, Expr]:
        """A work item's query, split and group."""
        of_group = _divide(item, self.groups)
        query = _divide(of_group, self.splits)
        return query, of_group - query * self.splits, item - of_group * self.groups

    def heads_of(self, group: Expr) -> tuple[Expr, Expr]:
        """A group's first head, and the one after its last."""
        return group * self.group_heads, T.min((group + 1) * self.group_heads, self.heads)


def _divide(number: Expr, divisor: Expr) -> Expr:
    """Exact while `number * (divisor - 1) < 2**31`. A loop works out the factor only once."""
    factor = (T.uint32(2**31 - 1) + T.cast(divisor, T.uint32)) // T.cast(divisor, T.uint32)
    return materialize(T.cast(widen(number) * widen(factor) >> 31, T.int32))


@dataclass(frozen=True)
class Ring:
    shape: Shape
    arch: str
    tiles: Tile
    steps: Buffer  # [teams, stages]: what each stage holds
    exists: Buffer  # [stages, keys / 32]: a bit for each key
    rescale: Buffer  # [stages, heads]: the QK warps' factor for the output so far
    filled_mbarriers: Buffer  # [stages] with `ping_pong`, where they replace `filled`; else None

    @property
    def ping_pong(self) -> bool:
        """Whether the QK and the PV GEMMs are made to take turns on the tensor cores.

        The consumer then keeps a scored stage until it has issued the next stage's QK GEMM, so
        that the PV GEMMs run during its softmax. That delays the producer, which otherwise waits
        for a stage's copies and signals `filled` as part of its next refill. So here the cp.async
        copies arrive on an mbarrier by themselves when they complete.

        It pays only where the tensor cores are the limit: with WGMMA, and keys that need no
        dequantising.
        """
        return self.filled_mbarriers is not None

    @property
    def cores(self) -> TensorCores:
        return TensorCores(self.shape.uses_wgmma)

    @property
    def teams(self) -> int:
        return pv_teams(self.shape)

    def tile(self, stage: Expr) -> Tile:
        return self.tiles.panel(stage * (KEY_DIM // PANEL))

    def probabilities(self, stage: Expr) -> Tile:
        """Once a tile is scored, its probabilities overwrite its RoPE values."""
        return self.tile(stage).panel(ROPE_PANEL)

    def after(self, stage: Expr) -> Expr:
        return T.Select(stage == self.shape.stages - 1, 0, stage + 1)

    def before(self, stage: Expr) -> Expr:
        return T.Select(stage == 0, self.shape.stages - 1, stage - 1)

    @property
    def qk_barrier(self) -> NamedBarrier:
        """Synchronises the QK warps. Its number follows those of the PV teams' own barriers."""
        return NamedBarrier(FIRST_FREE_BARRIER + self.teams, QK_THREADS)

    def filled(self, stage: Expr) -> NamedBarrier:
        """The producer arrives when the step is in the stage, and the consumer waits."""
        return self._barrier(0, stage, pv_threads(self.shape) + QK_THREADS)

    def scored(self, team: Expr, stage: Expr) -> NamedBarrier:
        """The consumer arrives when it has finished with the stage, and one PV team waits."""
        threads = pv_threads(self.shape) // self.teams + QK_THREADS
        return self._barrier(1 + team, stage, threads)

    def probabilities_read(self, stage: Expr) -> NamedBarrier:
        """Opens when both PV teams have read the probabilities, which may then be overwritten."""
        return self._barrier(1 + self.teams, stage, pv_threads(self.shape))

    def _barrier(self, kind: Expr, stage: Expr, threads: int) -> NamedBarrier:
        return NamedBarrier(self.qk_barrier.number + 1 + kind * self.shape.stages + stage, threads)


@T.macro
def allocate(shape: Shape, cache_format: CacheFormat, arch: str) -> Ring:
    threads, teams = pv_threads(shape), pv_teams(shape)
    tiles = panels.allocate(shape.keys, shape.stages * KEY_DIM)
    steps = panels.table((teams, shape.stages), T.int32)
    exists = panels.table((shape.stages, shape.keys // 32), T.uint32)
    rescale = panels.table((shape.stages, shape.heads), T.float32)
    ping_pong = shape.uses_wgmma and not cache_format.quantized
    # An mbarrier counts an arrival for the copies of each producer thread, and one for each warp's
    # plain stores to `steps` and `exists`.
    mbarriers = T.alloc_barrier([threads + threads // 32] * shape.stages) if ping_pong else None
    return Ring(shape, arch, tiles, steps, exists, rescale, mbarriers)
