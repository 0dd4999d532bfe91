"""The queries that stream past a key-major CTA: every head of a group, for a list of tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Expr
from cann_ops_tilelang._cuda.tiles import Locate
from cann_ops_tilelang.attention.nsa.cuda.plan import TILE


@dataclass(frozen=True)
class Stream:
    """A step is `TILE` rows. A token's rows may straddle two, so any group size fills them."""

    token_of: Callable[[Expr], Expr]  # ascending with the entry
    entries: Expr
    group: int
    kv_head: Expr

    @property
    def rows(self) -> Expr:
        return self.entries * self.group

    def entry(self, row: Expr) -> Expr:
        """Rows past the end count as the last token's."""
        return T.min(row // self.group, self.entries - 1)

    def token(self, row: Expr) -> Expr:
        return self.token_of(self.entry(row))

    def step_from(self, first_row: Expr) -> Locate:
        def locate(offset: Expr) -> tuple[tuple[Expr, Expr], Expr]:
            row = first_row + offset
            member = (offset if TILE % self.group == 0 else row) % self.group
            return (self.token(row), self.kv_head * self.group + member), row < self.rows

        return locate
