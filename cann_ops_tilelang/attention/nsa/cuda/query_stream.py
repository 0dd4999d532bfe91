"""The queries that stream past a key-major CTA: every head of a group, for a list of tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.tiles import Locate
from cann_ops_tilelang.attention.nsa.cuda.shapes import TILE, WARPGROUP


@dataclass(frozen=True)
class QueryStream:
    """A step has `TILE` rows. A token may straddle two steps, so any group size fills them."""

    token_of: Callable[[Expr], Expr]  # the token at an index of the list, which ascends
    tokens: Expr  # the length of the list
    group: int
    kv_head: Expr

    @property
    def rows(self) -> Expr:
        return self.tokens * self.group

    def list_index(self, row: Expr) -> Expr:
        """Rows past the end count as the last token's."""
        return materialize(T.min(row // self.group, self.tokens - 1))

    def token(self, row: Expr) -> Expr:
        return self.token_of(self.list_index(row))

    def step_from(self, first_row: Expr) -> Locate:
        def locate(offset: Expr) -> tuple[tuple[Expr, Expr], Expr]:
            row = first_row + offset
            member = (offset if TILE % self.group == 0 else row) % self.group
            return (
                materialize(self.token(row)),
                self.kv_head * self.group + member,
            ), row < self.rows

        return locate


class ConsecutiveQueries(QueryStream):
    """If the group size divides `TILE`, the addresses of a step's rows differ by constants."""

    def step_from(self, first_row: Expr) -> Locate:
        if TILE % self.group:
            return super().step_from(first_row)
        first, rows = (
            materialize(self.token_of(first_row // self.group)),
            materialize(self.rows - first_row),
        )
        first_head = self.kv_head * self.group
        return lambda row: ((first + row // self.group, first_head + row % self.group), row < rows)


@T.macro
def fetch_step(locate: Locate, stage: Expr, *copies: tuple[Buffer, Buffer]) -> None:
    """`tiles.fetch` for each pair of a source and a tile, with all tokens looked up first.

    If the lookups stood between the copies, each would read the list in shared memory again, and
    wait for it.
    """
    vectors = tiles.own_vectors(TILE, int(copies[0][1].shape[2]), WARPGROUP)
    located = [locate(row) for row, _ in vectors]
    for source, tile in copies:
        for (row, column), (index, exists) in zip(vectors, located, strict=True):
            tiles.fetch_elements(
                source, (*index, column), tile, (stage, row, column), VECTOR, exists
            )
