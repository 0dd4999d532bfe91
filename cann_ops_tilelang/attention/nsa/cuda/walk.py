"""A *walk* gives the tiles of keys that a tile of queries visits, in ascending order."""

from typing import Protocol

from cann_ops_tilelang._cuda.primitives import Buffer, Expr

# Later than any tile.
DONE = 2**31 - 1


class Walk(Protocol):
    """It looks one tile ahead, so that a kernel can fetch `upcoming` while it works on `current`.

    Each of the two is a register that holds a tile's number within its sequence.
    """

    @property
    def upcoming(self) -> Buffer:
        """`DONE` if no tile is left."""

    @property
    def current(self) -> Buffer: ...

    def advance(self) -> None: ...

    def visible(self, half: int) -> tuple[Expr, Expr]:
        """The first column of `current` that one of the thread's rows sees, and the end."""
