"""The Ascend kernels of `norm_rope`. They run on the vector cores, two to each cube core."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.norm_rope.form import QUERIES, Form

from .backward import backward_program
from .forward import forward_program


def forward(form: Form, in_place: bool, cube_cores: int) -> Programs:
    # With a norm, every column changes, so one kernel serves both ways.
    skips = in_place and not form.norms
    return {"forward": partial(forward_program, form, skips, 2 * cube_cores)}


def backward(form: Form, cube_cores: int) -> Programs:
    return {"backward": partial(backward_program, form, 2 * cube_cores)}


def every(cube_cores: int, **_: int) -> Programs:
    return forward(QUERIES, False, cube_cores) | backward(QUERIES, cube_cores)
