"""The kernel's shape, and how a call's work is divided."""

from typing import NamedTuple

from cann_ops_tilelang._cuda import HOPPER, has_large_sms, is_data_centre
from cann_ops_tilelang._sizes import ceil_div

# A team of four warps holds this many heads of a query in its registers.
TEAM_HEADS, TEAM_THREADS = 64, 128


class Shape(NamedTuple):
    """The sizes of a CTA, which streams tiles of keys past a group of heads."""

    teams: int
    keys: int  # in a tile
    stages: int  # tiles in shared memory

    @property
    def heads(self) -> int:
        return self.teams * TEAM_HEADS

    @property
    def query_steps(self) -> int:
        """The stages that the heads fill on their way to the registers."""
        return self.heads // self.keys


def shape_for(heads: int, arch: str) -> Shape:
    """A second team needs registers from the producer, which `setmaxnreg` hands over on Hopper."""
    teams = ceil_div(heads, TEAM_HEADS) if arch == HOPPER else 1
    if has_large_sms(arch):
        return Shape(teams, keys=64, stages=3)
    return Shape(teams, keys=32, stages=4 if is_data_centre(arch) else 2)


class Waves(NamedTuple):
    """Each of the `ctas` takes a list in every wave. Those of a last, partial wave are split."""

    ctas: int
    whole_lists: int
    splits: int  # of each other list


def waves(tokens: int, heads: int, entries: int, shape: Shape, sms: int) -> Waves:
    lists = tokens * ceil_div(heads, shape.heads)
    rest = lists % sms
    splits = min(sms // max(rest, 1), ceil_div(entries, shape.keys))
    return Waves(min(lists - rest + rest * splits, sms), lists - rest, splits)
