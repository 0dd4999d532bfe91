"""mHC post's Ascend kernels. They run on the vector cores, of which a cube core has two."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.mhc.post.ascend.backward import backward_program
from cann_ops_tilelang.mhc.post.ascend.forward import forward_program
from cann_ops_tilelang.mhc.post.form import TYPICAL, Form


def forward(form: Form, cube_cores: int) -> Programs:
    """The identity's kernels have fewer parameters, and so names of their own."""
    name = "forward" if form.mixes else "identity_forward"
    return {name: partial(forward_program, form, 2 * cube_cores)}


def backward(form: Form, cube_cores: int) -> Programs:
    name = "backward" if form.mixes else "identity_backward"
    return {name: partial(backward_program, form, 2 * cube_cores)}


def every(cube_cores: int, **_: int) -> Programs:
    return {
        name: trace
        for form in TYPICAL
        for name, trace in (forward(form, cube_cores) | backward(form, cube_cores)).items()
    }
