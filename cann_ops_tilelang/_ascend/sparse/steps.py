"""The order in which an AI core visits its work.

A *work item* is a query, a group of heads, and every `splits`-th tile of the query's list. A *step*
is one of its tiles. A work item without keys has one step too, which only writes its result.

A query may have a second list. Its tiles follow the first's, whose length is rounded up to whole
tiles for that. So all keys of a tile come from one cache.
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
    extra_lengths: Buffer | None = None

    @property
    def count(self) -> Scalar:
        return self.lengths.shape[0] * self.groups * self.splits

    def length(self, query: Scalar) -> Scalar:
        if self.extra_lengths is None:
            return self.lengths[query]
        tiles = T.truncdiv(self.lengths[query] + self.tile - 1, self.tile)
        return tiles * self.tile + self.extra_lengths[query]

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
        """What is left of `WorkItems.length`, from the tile's start on."""
        return self._keys_left[0]

    @property
    def first_key(self) -> Scalar:
        """The tile's start within `WorkItems.length`."""
        return self.items.length(self.items.query(self.item)) - self.keys_left

    @property
    def in_extra(self) -> Scalar:
        """Whether the tile is one of the second list. Only a step with keys may ask."""
        if self.items.extra_lengths is None:
            return False
        return self.keys_left <= self.items.extra_lengths[self.items.query(self.item)]

    @property
    def position(self) -> Scalar:
        """The tile's start in its own list."""
        if self.items.extra_lengths is None:
            return self.first_key
        in_second = self.items.extra_lengths[self.items.query(self.item)] - self.keys_left
        return T.Select(self.in_extra, in_second, self.first_key)

    @property
    def listed(self) -> Scalar:
        """The number of keys from the tile's start to the end of its own list."""
        if self.items.extra_lengths is None:
            return self.keys_left
        in_first = self.items.lengths[self.items.query(self.item)] - self.first_key
        return T.Select(self.in_extra, self.keys_left, in_first)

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
            length = items.length(items.query(step.item))
            step.set(step.item, length - items.split(step.item) * items.tile)
