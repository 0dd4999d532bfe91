"""The order in which an AI core visits its work.

A *work item* is a query, a group of heads, and every `splits`-th tile of the query's list. A *step*
is one of its tiles. A work item without keys has one step too, which only writes its result.
"""

from dataclasses import dataclass
from typing import Protocol

import tilelang.ascend.language as T
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import Buffer, Scalar

# In L1, a tile is written while the one before is scored, and the one before that is summed.
KEY_STAGES = 3


@dataclass(frozen=True)
class WorkItems:
    """Neighbouring cores get the head groups of one list, so that L2 answers both."""

    lengths: Buffer
    tile: int
    groups: Scalar = 1
    splits: Scalar = 1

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


@dataclass(frozen=True)
class Heads:
    """A vector core's half of each group. Some may lie past the last head."""

    half: Scalar
    group: int
    all: Scalar

    @property
    def rows(self) -> int:
        return self.group // 2

    def first(self, group: Scalar) -> Scalar:
        return group * self.group + self.half * self.rows

    def count(self, group: Scalar) -> Scalar:
        return T.min(self.rows, self.all - self.first(group))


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
    def first_key(self) -> Scalar:
        """The tile's start in its list."""
        return self.items.lengths[self.items.query(self.item)] - self.keys_left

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
        return T.And(exists, self.keys_left <= self.items.splits * self.items.tile)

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
    step.set(step.item, step.keys_left - items.splits * items.tile)
    if not step.has_keys:
        step.set(step.item + cores, 0)
        if step.item < items.count:
            length = items.lengths[items.query(step.item)]
            step.set(step.item, length - items.split(step.item) * items.tile)
