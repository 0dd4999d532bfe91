"""The copies to and from GM that several kernels make."""

import functools

import tilelang.ascend.language as T

from cann_ops_tilelang._ascend.dialect import KEEP_IN_L2, Buffer, Scalar

# To GM, for the next kernel to read.
write = functools.partial(T.copy, l2_cache_ctrl=KEEP_IN_L2)


@T.macro
def load_operand(
    parts: Buffer, part: Scalar, row: Scalar, column: Scalar, planes: Buffer, plane: Scalar
) -> None:
    """Fills a plane in L1 with a part's tile from `row` and `column` on, and past its edges zeros.

    TileLang writes those zeros with a fill for each edge. In a corner the two would overlap, with
    nothing to order them.
    """
    height, width = map(int, planes.shape[1:])
    rows, columns = parts.shape[1] - row, parts.shape[2] - column
    if rows < height and columns < width:
        T.clear(planes[plane, :, :])
        T.ascend_pipe_barrier("PIPE_MTE2")
        T.copy(parts[part, row:, column:], planes[plane, :rows, :columns])
    else:
        T.copy(parts[part, row : row + height, column : column + width], planes[plane, :, :])
