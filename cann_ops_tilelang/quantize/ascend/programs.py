"""The quantiser's Ascend kernel. It runs on the vector cores, of which a cube core has two."""

from functools import partial

from cann_ops_tilelang._ascend.fp8_rows import TILE_VALUES
from cann_ops_tilelang._jit.programs import Programs

from .kernel import quantize_program


def quantizer(dim: int, dtype: str, cube_cores: int) -> Programs:
    return {"rows": partial(quantize_program, dim, dtype, 2 * cube_cores)}


def every(cube_cores: int, dim: int = 128, **_: int) -> Programs:
    long_rows = quantizer(2 * TILE_VALUES + dim, "float32", cube_cores)["rows"]
    return quantizer(dim, "bfloat16", cube_cores) | {"long_rows": long_rows}
