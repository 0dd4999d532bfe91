"""Sums each row's heads into one query.

    summed[row] = the E4M3 values of quantize_fp8(sum_h weights[row, h] * q[row, h])

This is `pool.py`'s pipeline, with heads for keys and weights for their scales. So a sum that is not
finite becomes zeros. The scale is positive and would change no order, so it is dropped.
"""

import functools

import tilelang.ascend.language as T
import torch

from cann_ops_tilelang._ascend.dialect import schedule_by_hand, share
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang._torch.fp8 import E4M3_MAX, MIN_ABSMAX
from cann_ops_tilelang.attention.hisa.ascend.pool import STAGES, Pooler


@functools.cache
def sum_queries(heads: int, dim: int, cores: int) -> Program:
    rows = T.dynamic("rows")
    # The pooler divides the sum by `heads`, a power of two. With the least scale divided likewise,
    # its quotients are those of `quantize_fp8`.
    min_scale = float(torch.tensor(MIN_ABSMAX, dtype=torch.float32) / E4M3_MAX) / heads

    @T.prim_func
    def hisa_sum_queries(
        summed: T.Tensor((rows, dim), "float8_e4m3fn"),
        weights: T.Tensor((rows, heads), "float32"),
        q: T.Tensor((rows * heads, dim), "float8_e4m3fn"),
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            pooler = Pooler(dim, heads, min_scale)
            for turn in T.serial(share(rows, core, cores)):
                row, stage = turn * cores + core, turn % STAGES
                pooler.fetch(stage, q[row * heads : (row + 1) * heads, :], weights[row, :])
                pooler.write(stage, summed[row, :], None)

    return hisa_sum_queries
