"""How many bytes a batched matmul reads from an Ascend chip's global memory (GM) and from its L2.

In each batch, A [m, k] and B [n, k] give an output of mc x nc tiles. A panel is one tile's rows of
an operand, over all of k. Every tile loads one panel of each operand, so the cores load A nc times
and B mc times. The order of the tiles decides how many of those loads L2 can serve.

This file imports only the standard library, so that a copy of it runs anywhere.
"""

import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

__all__ = ["ASCEND_950PR", "Chip", "MatmulPlan", "SplitResident", "plan_matmul"]

# Far past what GM holds. The search for a group takes about the square root of this many steps.
_MAX_SIZE = 2**32

# The cube's rate by the bytes of an element, as a multiple of BF16's. From TileLang's scheduler.
_CUBE_RATES = {1: 2.0, 2: 1.0, 4: 1 / 16}


def _integer(name: str, value: object) -> int:
    """As a Python int: products of NumPy's would overflow."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    return int(value)


def _size(name: str, value: object, limit: int = _MAX_SIZE) -> int:
    if not 1 <= (size := _integer(name, value)) <= limit:
        raise ValueError(f"{name} must be from 1 to {limit}, got {size}")
    return size


def _rate(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be int or float, got {type(value).__name__}")
    if not 0 < (rate := float(value)) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return rate


@dataclass(frozen=True, kw_only=True)
class Chip:
    """A chip's peak figures. Make a variant with `dataclasses.replace`."""

    name: str
    l2_bytes: int
    l2_bytes_per_second: float
    gm_bytes_per_second: float
    cube_cores: int
    flops_per_core: float  # a second, in BF16

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"name must be str, got {type(self.name).__name__}")
        for field, limit in (("l2_bytes", 2**64), ("cube_cores", _MAX_SIZE)):
            object.__setattr__(self, field, _size(field, getattr(self, field), limit))
        for field in ("l2_bytes_per_second", "gm_bytes_per_second", "flops_per_core"):
            object.__setattr__(self, field, _rate(field, getattr(self, field)))


ASCEND_950PR = Chip(
    name="Ascend 950PR",
    l2_bytes=128 << 20,
    l2_bytes_per_second=5.2e12,
    gm_bytes_per_second=1.6e12,
    cube_cores=32,
    flops_per_core=13.5e12,
)


@dataclass(frozen=True, kw_only=True)
class SplitResident:
    """Each part of one operand stays in L2 in turn, while all of the other streams past it.

    The fields that it shares with `MatmulPlan` mean the same.
    """

    operand: Literal["A", "B"]  # the one that is split, and read once
    parts: int  # also the times that the other is read
    group: tuple[int, int]
    gm_bytes: int
    l2_bytes: int
    load_seconds: float


@dataclass(frozen=True, kw_only=True)
class MatmulPlan:
    """Byte counts are for the inputs of all batches. Times are estimates, at peak rates."""

    scene: Literal["S_A", "S_B", "S_C"]
    group: tuple[int, int]  # the panels of A and of B that L2 holds at once
    reads: tuple[int, int]  # the times that A and B are read from GM
    input_bytes: int
    gm_bytes: int
    l2_bytes: int  # the loads that L2 serves
    load_seconds: float  # L2 time plus GM time, which includes writing the output
    cube_seconds: float
    bound: Literal["loads", "cube"]
    split_resident: SplitResident | None  # only in S_C, and only if a part fits


def plan_matmul(
    batch: int,
    m: int,
    n: int,
    k: int,
    *,
    element_bytes: int = 2,
    tile: tuple[int, int] = (176, 176),
    chip: Chip = ASCEND_950PR,
) -> MatmulPlan:
    """Plan `batch` products of an m x k matrix A and a k x n matrix B, in output tiles of `tile`.

    If one batch's operands take a and b bytes, and GM is read ra times for A and rb times for B::

        gm_bytes = batch * (ra * a + rb * b)
        l2_bytes = batch * ((nc - ra) * a + (mc - rb) * b)

    ra = rb = 1 if the inputs of all batches fit in L2 (scene S_A), or one operand fits beside two
    panels of the other (S_B). Otherwise (S_C) the output goes in groups of mg x ng tiles, each of
    which reads its panels anew: ra = ceil(nc / ng) and rb = ceil(mc / mg), for the group that fits
    with the least GM traffic.

    Sizes are from 1 to 2**32, and `element_bytes` is 1, 2 or 4. Raises `ValueError` if L2 cannot
    hold one panel of each operand.
    """
    batch, m, n, k = _size("batch", batch), _size("m", m), _size("n", n), _size("k", k)
    element_bytes = _element_bytes(element_bytes)
    tile_m, tile_n = _tile(tile)
    if not isinstance(chip, Chip):
        raise TypeError(f"chip must be a traffic.Chip, got {type(chip).__name__}")

    a, b = _Operand(m, tile_m, k * element_bytes), _Operand(n, tile_n, k * element_bytes)
    matmul = _Matmul(batch, a, b, batch * m * n * element_bytes, chip)
    if (least := matmul.footprint((1, 1))) > chip.l2_bytes:
        raise ValueError(
            f"not even one panel of each operand fits in L2: with k = {k} and tile = "
            f"({tile_m}, {tile_n}) they take {least:,} bytes, and L2 holds {chip.l2_bytes:,}; "
            "split k or use a smaller tile"
        )

    input_bytes = matmul.gm_bytes((1, 1))
    scene: Literal["S_A", "S_B", "S_C"]
    if group := matmul.resident_group():
        scene, reads = "S_A" if input_bytes <= chip.l2_bytes else "S_B", (1, 1)
    else:
        group = matmul.best_group()
        scene, reads = "S_C", matmul.reads(group)

    flops_per_second = chip.cube_cores * chip.flops_per_core * _CUBE_RATES[element_bytes]
    load_seconds = matmul.load_seconds(reads)
    cube_seconds = 2 * batch * m * n * k / flops_per_second
    return MatmulPlan(
        scene=scene,
        group=group,
        reads=reads,
        input_bytes=input_bytes,
        gm_bytes=matmul.gm_bytes(reads),
        l2_bytes=matmul.l2_bytes(reads),
        load_seconds=load_seconds,
        cube_seconds=cube_seconds,
        bound="loads" if load_seconds > cube_seconds else "cube",
        split_resident=matmul.best_split() if scene == "S_C" else None,
    )


def _element_bytes(value: object) -> int:
    if (element_bytes := _integer("element_bytes", value)) not in _CUBE_RATES:
        raise ValueError(f"element_bytes must be 1, 2 or 4, got {element_bytes}")
    return element_bytes


def _tile(value: object) -> tuple[int, int]:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"tile must be a pair of ints, got {type(value).__name__}")
    if len(value) != 2:
        raise ValueError(f"tile must hold 2 sizes, along m and n, got {len(value)}")
    return _size("tile[0]", value[0]), _size("tile[1]", value[1])


_Pair = tuple[int, int]  # for A and for B
_STREAMED_PANELS = 2  # one in use and one on its way


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


@dataclass(frozen=True)
class _Operand:
    """A or B, in one batch. Its last panel may be short: nothing is padded."""

    rows: int
    panel_rows: int
    row_bytes: int

    @property
    def panels(self) -> int:
        return _ceil_div(self.rows, self.panel_rows)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def bytes_of(self, panels: int) -> int:
        return min(panels * self.panel_rows, self.rows) * self.row_bytes

    def share_within(self, room: int) -> int:
        """The panels of a share, with as few even shares as fit in `room` bytes; 0 if none does."""
        if self.nbytes <= room:
            return self.panels
        most = room // (self.panel_rows * self.row_bytes)
        return _ceil_div(self.panels, _ceil_div(self.panels, most)) if most > 0 else 0


@dataclass(frozen=True)
class _Matmul:
    batch: int
    a: _Operand
    b: _Operand
    output_bytes: int
    chip: Chip

    def footprint(self, group: _Pair) -> int:
        return self.a.bytes_of(group[0]) + self.b.bytes_of(group[1])

    def reads(self, group: _Pair) -> _Pair:
        """If every group reads its panels anew."""
        return _ceil_div(self.b.panels, group[1]), _ceil_div(self.a.panels, group[0])

    def gm_bytes(self, reads: _Pair) -> int:
        return self.batch * (reads[0] * self.a.nbytes + reads[1] * self.b.nbytes)

    def l2_bytes(self, reads: _Pair) -> int:
        # With no L2, every tile would read its two panels from GM.
        return self.gm_bytes(self.reads((1, 1))) - self.gm_bytes(reads)

    def load_seconds(self, reads: _Pair) -> float:
        gm_seconds = (self.gm_bytes(reads) + self.output_bytes) / self.chip.gm_bytes_per_second
        return self.l2_bytes(reads) / self.chip.l2_bytes_per_second + gm_seconds

    def resident_group(self) -> _Pair | None:
        """Both operands if they fit, or else the one that needs less room with two other panels."""
        mc, nc = self.a.panels, self.b.panels
        one_resident = min((mc, _STREAMED_PANELS), (_STREAMED_PANELS, nc), key=self.footprint)
        for group in ((mc, nc), one_resident):
            if self.footprint(group) <= self.chip.l2_bytes:
                return group
        return None

    def best_group(self) -> _Pair:
        """The least GM traffic, then the least room in L2, then the fewest panels of A."""
        return min(
            self._groups_worth_trying(),
            key=lambda group: (self.gm_bytes(self.reads(group)), self.footprint(group), group),
        )

    def _groups_worth_trying(self) -> Iterator[_Pair]:
        """For each number of reads of B, the fewest panels of A, and B's in the room left."""
        mg = 1
        while ng := self.b.share_within(self.chip.l2_bytes - self.a.bytes_of(mg)):
            yield mg, ng
            if mg == self.a.panels:
                return
            mg = _ceil_div(self.a.panels, _ceil_div(self.a.panels, mg) - 1)

    def best_split(self) -> SplitResident | None:
        return min(
            self._splits(),
            key=lambda split: (split.gm_bytes, self.footprint(split.group)),
            default=None,
        )

    def _splits(self) -> Iterator[SplitResident]:
        a, b, l2_bytes = self.a, self.b, self.chip.l2_bytes
        if mg := a.share_within(l2_bytes - b.bytes_of(_STREAMED_PANELS)):
            group = mg, min(_STREAMED_PANELS, b.panels)
            yield self._split("A", group, reads=(1, _ceil_div(a.panels, mg)))
        if ng := b.share_within(l2_bytes - a.bytes_of(_STREAMED_PANELS)):
            group = min(_STREAMED_PANELS, a.panels), ng
            yield self._split("B", group, reads=(_ceil_div(b.panels, ng), 1))

    def _split(self, operand: Literal["A", "B"], group: _Pair, reads: _Pair) -> SplitResident:
        return SplitResident(
            operand=operand,
            parts=max(reads),
            group=group,
            gm_bytes=self.gm_bytes(reads),
            l2_bytes=self.l2_bytes(reads),
            load_seconds=self.load_seconds(reads),
        )
