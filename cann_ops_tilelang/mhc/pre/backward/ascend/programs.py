"""The Ascend kernels of `mhc_pre`'s backward pass. A cube core has two vector cores."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.mhc.pre.ascend.plan import Form

from .dots import dots_program
from .gates import gates_program
from .grad_streams import grad_streams_program
from .grad_weight import grad_weight_program
from .sums import sums_program


def backward(form: Form, adds: bool, cube_cores: int) -> Programs:
    """It `adds` if the streams also have a gradient from elsewhere."""
    return {
        "dots": partial(dots_program, form.streams, form.dtype, 2 * cube_cores),
        "gates": partial(gates_program, form.streams, form.gates, 2 * cube_cores),
        "grad_streams": partial(grad_streams_program, form, adds, cube_cores),
        "grad_weight": partial(grad_weight_program, form.rows, form.parts, cube_cores),
        "sums": partial(sums_program, 2 * cube_cores),
    }


def every(cube_cores: int, **_: int) -> Programs:
    return backward(Form(), True, cube_cores)
