"""What a launch on the model ends in."""

from dataclasses import dataclass


class AscendModelError(RuntimeError):
    """The kernel did something that would go wrong on the chip, or that the model can't follow."""


@dataclass(frozen=True)
class Estimate:
    """A launch's cost by the model's table of rates. It is not a measurement."""

    kernel: str
    cycles: float  # the larger of core_cycles and memory_cycles
    busy: dict[str, float]  # the last core's cycles on each pipe, as in "cube M" or "vector MTE2"
    bytes_read: int  # from GM or L2, by all cores
    bytes_written: int
    core_cycles: float = 0  # until the last core ends, if no core had to wait for another's bytes
    memory_cycles: float = 0  # for gm_bytes and then l2_bytes, at the bandwidth that all share
    gm_bytes: int = 0  # read from GM or written to it, in whole sectors
    l2_bytes: int = 0  # likewise, for what L2 serves or keeps
