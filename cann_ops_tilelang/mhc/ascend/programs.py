"""mHC post's Ascend kernels. They run on the vector cores, of which a cube core has two."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.mhc.ascend.backward import backward_program
from cann_ops_tilelang.mhc.ascend.forward import forward_program
from cann_ops_tilelang.mhc.form import TYPICAL, Form


def forward(form: Form, cube_cores: int) -> Programs:
    return {"forward": partial(forward_program, form, 2 * cube_cores)}


def backward(form: Form, cube_cores: int) -> Programs:
    return {"backward": partial(backward_program, form, 2 * cube_cores)}


def every(cube_cores: int, **_: int) -> Programs:
    return {
        prefix + name: trace
        for prefix, form in TYPICAL.items()
        for name, trace in (forward(form, cube_cores) | backward(form, cube_cores)).items()
    }
