"""Keys in UB as the cache holds them, and how they become strips of BF16."""

import tilelang.ascend.language as T
from tilelang.ascend.language import simd as S
from tilelang.language.meta import inline

from cann_ops_tilelang._ascend.dialect import LANES, Buffer, Scalar, Vector, as_type, hardware_loop
from cann_ops_tilelang._ascend.narrowing import high_halves
from cann_ops_tilelang._ascend.sparse.keys import BATCH
from cann_ops_tilelang._ascend.sparse.strips import STRIP, Strips
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, ROPE_DIM, CacheFormat

# The latent values that one BF16 register holds. In a quantised row they share a scale.
_GROUP = 2 * LANES
_GROUPS = LATENT_DIM // _GROUP
assert BATCH * _GROUPS == LANES  # a batch's scales fill a register
_BLOCK_WORDS = 8  # of the 32 bytes to which loads and copies are aligned


class Fetched:
    def __init__(self, keys: int, dim: int, cache_format: CacheFormat) -> None:
        assert cache_format.scale_group in (0, _GROUP)
        self.quantized, self.has_rope = cache_format.quantized, dim > LATENT_DIM
        self.rope_at, self.scales_at = cache_format.rope_at, cache_format.scales_at
        scales_end = self.scales_at + cache_format.scale_count * cache_format.scale_bytes
        # Of those that are read.
        self.row_bytes = max(self.rope_at + 2 * (dim - LATENT_DIM), scales_end)
        self.tail_at = self.rope_at if self.has_rope and not self.quantized else None
        self.row_words = ceil_div(self.row_bytes, 4 * _BLOCK_WORDS) * _BLOCK_WORDS
        self.rows = T.alloc_shared((keys, 4 * self.row_words), "uint8")
        if self.quantized:  # each scale of a batch, as two BF16 values that add up to it
            self.scales = T.alloc_shared((BATCH, _GROUPS, 2), "bfloat16")

    @inline
    def lay_out(self, first: Scalar, strips: Strips, stage: Scalar) -> None:
        if self.quantized:
            self._split_scales(first)
        for key in hardware_loop(BATCH):
            for group in tuple(range(_GROUPS)):
                strips.store(self._latent(first, key, group), stage, key, group * _GROUP)
        if self.has_rope:
            self._lay_out_rope(first, strips, stage)

    def _as(self, dtype: str) -> Buffer:
        columns = 32 * self.row_words // T.dtype(dtype).bits
        return T.view(self.rows, (self.rows.shape[0], columns), dtype)

    @inline
    def _starts_of_rows(self, words: int) -> Vector:
        """For a gather: the first few words of as many rows as fill a register."""
        lane = S.vci(0, "int32")
        row = S.vshrs(lane, words.bit_length() - 1)
        return S.vadd(lane, S.vmuls(row, self.row_words - words))

    def _gather(self, first: Scalar, byte: int, words: Vector) -> Vector:
        index = as_type(S.vadds(words, byte // 4), "uint32")
        return S.vgather2(self._as("uint32")[first, 0], index)

    @inline
    def _split_scales(self, first: Scalar) -> None:
        scales = self._gather(first, self.scales_at, self._starts_of_rows(_GROUPS))
        head = S.vshls(S.vshrs(scales, 16), 16)
        rest = S.vcvt(S.vsub(as_type(scales, "float32"), as_type(head, "float32")), "bfloat16")
        both = S.vor(head, as_type(rest, "uint32"))
        S.vsts(self.scales[0, 0, 0], as_type(both, "bfloat16"), dist="NORM_B16")
        S.mem_bar("VST_VLD")

    @inline
    def _latent(self, first: Scalar, key: Scalar, group: int) -> Vector:
        """An E4M3 value is exact in BF16, and is multiplied by both halves of its scale there.

        That costs half as much as one multiplication in FP32 and the rounding after it.
        """
        values = S.alloc_var("bfloat16")
        if self.quantized:
            codes = high_halves(*(self._codes(first + key, group * _GROUP + i) for i in (0, LANES)))
            rest, head = (S.vld(self.scales[key, group, i], "BRC_B16") for i in (0, 1))
            values = S.vmul(codes, rest)
            S.vmula(values, codes, head)
        else:
            values = S.vld(self._as("bfloat16")[first + key, group * _GROUP])
        return values

    def _codes(self, row: Scalar, column: int) -> Vector:
        codes = S.vld(self.rows[row, column], "UNPK4_B8")
        return S.vcvt(as_type(codes, "float8_e4m3fn"), "float32")

    @inline
    def _lay_out_rope(self, first: Scalar, strips: Strips, stage: Scalar) -> None:
        """In a quantised row they may not be aligned for a load."""
        words = self._starts_of_rows(_BLOCK_WORDS)
        for key in tuple(range(0, BATCH, LANES // _BLOCK_WORDS)):
            for column in tuple(range(0, ROPE_DIM, STRIP)):
                values = self._gather(first + key, self.rope_at + 2 * column, words)
                place = stage, (LATENT_DIM + column) // STRIP, key, 0
                S.vsts(strips.staged[place], as_type(values, "bfloat16"), dist="NORM_B16")
