"""The order in which an AI core visits its work, and what its three cores share.

A *work item* is a query, a group of heads, and every `splits`-th tile of the query's list. A *step*
is one of its tiles. A work item without keys has one step too, which only writes its result.
"""

from dataclasses import dataclass
from typing import Protocol

import tilelang.ascend.language as T
from tilelang.language.meta import inline
from tilelang.layout import make_ascend_major_k_layout

from cann_ops_tilelang._ascend.dialect import Buffer, Scalar
from cann_ops_tilelang._ascend.semaphores import Semaphore
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, ROPE_DIM

from .plan import PANEL, TILE

PANELS = LATENT_DIM // PANEL
# A tile is written while the one before is scored, and the one before that is summed.
KEY_STAGES = 3
SUM_STAGES = 2

KEYS_READY, PROBS_READY = Semaphore(0, "MTE3", "MTE1"), Semaphore(1, "MTE3", "MTE1")
SCORES_READY, SCORES_FREE = Semaphore(2, "FIX", "V"), Semaphore(3, "V", "FIX")
SUMS_READY, SUMS_FREE = Semaphore(4, "FIX", "V"), Semaphore(5, "V", "FIX")


class Exchange:
    """The buffers that one kind of core writes for the other. Each vector core has half the heads.

    Those in L1 need no semaphore to free them: a vector core writes one only after it has received
    the result of the GEMM that read it last.
    """

    def __init__(self, group: int) -> None:
        self.latent = T.alloc_l1((KEY_STAGES, TILE, LATENT_DIM), "bfloat16")
        self.rope = T.alloc_l1((KEY_STAGES, TILE, ROPE_DIM), "bfloat16")
        # L1 is full, so a scored tile's probabilities take the place of its RoPE values.
        self.probs = T.view(self.rope, (KEY_STAGES, ROPE_DIM, TILE))
        operands = self.latent, self.rope, self.probs
        T.annotate_layout({each: make_ascend_major_k_layout(each) for each in operands})
        self.scores = T.alloc_shared((1, group // 2, TILE), "float32")
        self.sums = T.alloc_shared((SUM_STAGES, group // 2, PANEL), "float32")


@dataclass(frozen=True)
class WorkItems:
    """Neighbouring cores get the head groups of one list, so that L2 answers both."""

    lengths: Buffer
    groups: Scalar
    splits: Scalar

    @property
    def count(self) -> Scalar:
        return self.lengths.shape[0] * self.groups * self.splits

    def row(self, item: Scalar) -> Scalar:
        """The row of the results, which is `query * splits + split`."""
        return T.truncdiv(item, self.groups)

    def query(self, item: Scalar) -> Scalar:
        return T.truncdiv(self.row(item), self.splits)

    def split(self, item: Scalar) -> Scalar:
        return T.truncmod(self.row(item), self.splits)

    def group(self, item: Scalar) -> Scalar:
        return T.truncmod(item, self.groups)


class Step:
    """Before the first step and after the last, `item` is out of range and there are no keys."""

    def __init__(self, items: WorkItems, number: Scalar) -> None:
        self.items, self.number = items, number
        self._item, self._keys_left = T.alloc_var("int32"), T.alloc_var("int32")

    @property
    def item(self) -> Scalar:
        return self._item[0]

    @property
    def keys_left(self) -> Scalar:
        """The number of keys from the tile's start to the list's end."""
        return self._keys_left[0]

    @property
    def key_stage(self) -> Scalar:
        """Use it inline: TileLang forgets the range of a value that is bound to a name."""
        return self.number % KEY_STAGES

    @property
    def has_keys(self) -> Scalar:
        return self.keys_left > 0

    @property
    def is_last(self) -> Scalar:
        exists = T.And(self.item >= 0, self.item < self.items.count)
        return T.And(exists, self.keys_left <= self.items.splits * TILE)

    @inline
    def set(self, item: Scalar, keys_left: Scalar) -> None:
        self._item[0] = item
        self._keys_left[0] = keys_left


class Visitor(Protocol):
    depth: int

    def visit(self, *steps: Step) -> None:
        """The next step and those before it, `depth` in all."""


@T.macro
def walk(items: WorkItems, core: Scalar, cores: int, visitor: Visitor) -> None:
    """An AI core's three cores all walk here, so they agree on the steps."""
    number = T.alloc_var("int32", init=visitor.depth)
    steps = [Step(items, number - visitor.depth + 1 - lag) for lag in range(visitor.depth)]
    for step in steps:
        step.set(core - cores, 0)
    while steps[-1].item < items.count:
        for lag in tuple(range(visitor.depth - 1, 0, -1)):
            steps[lag].set(steps[lag - 1].item, steps[lag - 1].keys_left)
        _advance(steps[0], cores)
        visitor.visit(*steps)
        number = number + 1


@T.macro
def _advance(step: Step, cores: int) -> None:
    items = step.items
    step.set(step.item, step.keys_left - items.splits * TILE)
    if not step.has_keys:
        step.set(step.item + cores, 0)
        if step.item < items.count:
            length = items.lengths[items.query(step.item)]
            step.set(step.item, length - items.split(step.item) * TILE)
