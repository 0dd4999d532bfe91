"""Which keys a position sees under a banded mask."""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import Expr
from cann_ops_tilelang.attention.nsa.cuda.shapes import BandArguments


class Band(BandArguments):
    def last_token(self, key: Expr) -> Expr:
        """The position of the last token that a key stands for."""
        return (key << self.stride_bits) + self.size - 1

    def end(self, position: Expr) -> Expr:
        """The key after the last one that a position sees."""
        return T.max(((position + 1 - self.size) >> self.stride_bits) + 1, 0)

    def begin(self, position: Expr) -> Expr:
        """The first key that a position sees."""
        return self.end(position - self.window - 1)
