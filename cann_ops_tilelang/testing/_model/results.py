"""What a launch on the model ends in."""

from dataclasses import dataclass


class AscendModelError(RuntimeError):
    """The kernel did something that would go wrong on the chip, or that the model can't follow."""


@dataclass(frozen=True)
class Estimate:
    """A launch's cost by the model's table of rates. It is not a measurement."""

    kernel: str
    cycles: float  # until the last core ends
    busy: dict[str, float]  # that core's cycles on each pipe, as in "cube M" or "vector MTE2"
    bytes_read: int  # from GM or L2, by all cores
    bytes_written: int
