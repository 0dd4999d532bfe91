"""What the backward kernels are compiled for."""

from typing import NamedTuple

from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.mhc.pre.contract import gate_rows

MMA_DEPTH = 8  # of a TF32 MMA, and its width too


class Given(NamedTuple):
    """Which gradients come in."""

    streams: bool = False
    x: bool = True
    post: bool = True
    comb: bool = True
    new_pre: bool = False


class Wanted(NamedTuple):
    """Which gradients go out."""

    residual: bool = True
    weight: bool = True
    scale: bool = True
    bias: bool = True
    norm_weight: bool = True
    pre: bool = False


class Form(NamedTuple):
    streams: int = 4
    gates: int = 3
    dtype: str = "bfloat16"
    weight_dtype: str = "float32"
    norm_dtype: str | None = "float32"  # None unless a gradient passes through the norm
    has_pre: bool = False  # whether the caller's `pre` made `x`
    given: Given = Given()
    wanted: Wanted = Wanted()

    @property
    def rows(self) -> int:
        return sum(gate_rows(self.streams)[: self.gates])

    @property
    def has_norm(self) -> bool:
        return self.norm_dtype is not None

    @property
    def through_weight(self) -> bool:
        """Whether any gradient reaches the projection."""
        given = self.given
        return (given.x and not self.has_pre) or given.post or given.comb or given.new_pre

    @property
    def runs_dots(self) -> bool:
        return self.given.x and (self.has_norm or not self.has_pre or self.wanted.pre)

    @property
    def runs_project(self) -> bool:
        return self.wanted.residual or self.wanted.weight or self.wanted.norm_weight

    @property
    def sums_gates(self) -> bool:
        return self.wanted.scale or self.wanted.bias

    @property
    def runs_sums(self) -> bool:
        return self.wanted.weight or self.wanted.norm_weight or self.sums_gates

    @property
    def stages_grad_x(self) -> bool:
        return self.given.x and (self.wanted.residual or self.wanted.norm_weight)

    @property
    def staged_rows(self) -> int:
        """How many of a token's rows `project` reads."""
        return self.streams * (1 + self.given.streams) + self.stages_grad_x

    @property
    def dots(self) -> int:
        """How many sums over its channels a token needs."""
        return 2 * self.streams + 2 if self.has_norm else self.streams


class Factors(NamedTuple):
    """Where the factors lie in a token's row of FP32 numbers, which `gates` writes for `project`.

    The row starts with the gradient of `W r`, padded with zeros to whole MMAs.
    """

    mix: int  # n of them
    shrink: int
    overlap: int
    length: int  # with the padding to whole vectors

    @property
    def pitch(self) -> int:
        """In shared memory. At 4 modulo 8, the reads of either MMA's operand use all banks."""
        return self.length | 4

    @classmethod
    def of(cls, form: Form) -> "Factors":
        mix = ceil_div(form.rows, MMA_DEPTH) * MMA_DEPTH
        shrink = mix + form.streams
        return cls(mix, shrink, shrink + 1, ceil_div(shrink + 2, 4) * 4)
