"""RoPE as a kernel of its own. `nsa/cuda/rope.py` has the rotation.

out[t, h] = x[t, h] rotated by direction * positions[t]
"""

import tilelang.language as T

from cann_ops_tilelang._cuda.primitives import materialize
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.cuda import rope

_THREADS = 128
# A thread rotates this many heads by the angles that it has worked out.
_THREAD_HEADS = 8


def rotate_program(dim: int, dtype: str) -> Program:
    rows, heads = T.dynamic("rows, heads")
    across = rope.threads_across(dim)

    @T.prim_func
    def nsa_rotate(
        x: T.Tensor((rows, heads, dim), dtype),
        positions: T.Tensor((rows,), T.int32),
        log2_theta: T.float64,
        direction: T.float32,
        out: T.Tensor((rows, heads, dim), dtype),
    ) -> None:
        grid = T.ceildiv(rows, _THREADS // across), T.ceildiv(heads, _THREAD_HEADS)
        with T.Kernel(*grid, threads=_THREADS) as (cta, head_tile):
            row = materialize(cta * (_THREADS // across) + T.get_thread_binding() // across)
            if row < rows:
                rotation = rope.rotation_at(positions[row], dim, log2_theta, direction)
                for i in T.unroll(_THREAD_HEADS):
                    head = head_tile * _THREAD_HEADS + i
                    if head < heads:
                        pair = rope.load_pair(x, (row, head))
                        rope.store_rotated(pair, rotation, out, (row, head))

    return nsa_rotate
