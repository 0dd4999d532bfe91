"""The sizes that follow from a kernel's settings. Those in shared memory count 32-bit words."""

from dataclasses import dataclass

import torch

from cann_ops_tilelang._cuda import hoisting
from cann_ops_tilelang._cuda.barriers import FIRST_FREE_BARRIER, NamedBarrier
from cann_ops_tilelang._cuda.panels import PANEL
from cann_ops_tilelang._cuda.primitives import Expr, materialize
from cann_ops_tilelang.mhc.post.form import Form as PostForm

from ..plan import CLUSTER, Form, tile_tokens

STREAMS = 4
# Of each kind: GEMM warps and token warps.
WARPS = 8
THREADS = 32 * WARPS
STARTING_REGISTERS = 128
# A CTA can be three steps ahead of the slowest reader of its messages, as `exchange.py` shows.
TURNS = 4
# The token warps fill the first two stages, while the others still hold the weight.
EARLY_STAGES = 2
# Those of a token: `post`, `comb` and `pre`.
GATE_WORDS = STREAMS * (STREAMS + 2)

AMONG_GEMM_WARPS = NamedBarrier(FIRST_FREE_BARRIER, THREADS)
AMONG_TOKEN_WARPS = NamedBarrier(FIRST_FREE_BARRIER + 1, THREADS)
X_SQUARES_STORED = NamedBarrier(FIRST_FREE_BARRIER + 2, THREADS)

_SHARED_WORDS = 225 * 256  # of 227 KiB, which leaves room for the mbarriers and the alignment
_MOST_STAGES = 6


def ready(step: Expr) -> NamedBarrier:
    """Token warps arrive when they have mixed that step's tile, and read that of `step - 2`."""
    return NamedBarrier(FIRST_FREE_BARRIER + 3 + (step & 1), 2 * THREADS)


def kept(index: Expr) -> Expr:
    """In a register. nvcc would rather work it out again at each use."""
    return materialize(hoisting.opaque(index))


@dataclass(frozen=True)
class Shape:
    form: Form
    mixing: PostForm | None  # None without `mhc_post`
    channels: int

    @property
    def slice(self) -> int:
        """A CTA's channels."""
        return self.channels // CLUSTER

    @property
    def tokens(self) -> int:
        """Of a tile."""
        return tile_tokens(self.channels)

    @property
    def lanes(self) -> int:
        """Those of a token warp that share a token."""
        return THREADS // self.tokens

    @property
    def panels(self) -> int:
        return self.slice // PANEL

    @property
    def has_gates(self) -> bool:
        """Whether any come with the call."""
        return self.mixing is not None or self.form.given_pre

    @property
    def parked_octets(self) -> int:
        """At the widest, a mix needs the registers of so many of the first MMAs' operands."""
        return 2 if self.mixing is not None and self.panels * self.form.octets > 20 else 0

    @property
    def gemm_registers(self) -> int:
        """The weight, the addresses, and what each eight tokens need."""
        held = 8 * self.panels * self.form.octets - 4 * self.parked_octets
        return max(STARTING_REGISTERS, held + 16 + 3 * self.tokens)

    @property
    def token_registers(self) -> int:
        return 2 * STARTING_REGISTERS - self.gemm_registers

    @property
    def panel_words(self) -> int:
        return self.tokens * PANEL // 2

    @property
    def stage_words(self) -> int:
        return (STREAMS + (self.mixing is not None)) * self.panels * self.panel_words

    @property
    def partial_words(self) -> int:
        """A token's dots. With four more, the MMA's layout meets each bank once."""
        return 8 * self.form.octets + 4

    @property
    def warp_partials(self) -> int:
        return self.tokens * (self.partial_words + 1)

    @property
    def message_words(self) -> int:
        return (STREAMS + 1) * self.tokens + self.form.rows - STREAMS

    @property
    def weight_pair_words(self) -> int:
        return int(getattr(torch, self.form.weight_dtype).itemsize) // 2

    @property
    def weight_row_words(self) -> int:
        """A row's slices of all streams. The padding keeps eight rows out of each other's banks."""
        return (STREAMS * self.slice // 2 + 4) * self.weight_pair_words

    @property
    def stages(self) -> int:
        return min(self._spare_words // self.stage_words, _MOST_STAGES)

    @property
    def weight_buffers(self) -> int:
        """At the start, the later stages hold this many octets of the weight's rows."""
        room = self._spare_words - EARLY_STAGES * self.stage_words
        return min(room // (8 * self.weight_row_words), self.form.octets)

    @property
    def gates_start(self) -> int:
        weight = self.weight_buffers * 8 * self.weight_row_words
        return max(self.stages * self.stage_words, EARLY_STAGES * self.stage_words + weight)

    @property
    def ring_words(self) -> int:
        return self.gates_start + self.has_gates * self.stages * self.tokens * GATE_WORDS

    @property
    def _spare_words(self) -> int:
        partials = WARPS * self.warp_partials
        inboxes = CLUSTER * (TURNS * self.message_words + 2 * self.tokens)
        gates = self.has_gates * _MOST_STAGES * self.tokens * GATE_WORDS
        parked = 4 * THREADS * self.parked_octets
        return _SHARED_WORDS - partials - inboxes - gates - parked - self.slice
