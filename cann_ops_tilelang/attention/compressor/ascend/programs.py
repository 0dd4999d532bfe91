"""The Ascend kernels of `compress_kv`. They run on the vector cores, two to each cube core."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.compressor.form import TYPICAL, Form

from .backward import backward_program
from .clear_unused import clear_unused_program
from .count_entries import count_entries_program
from .forward import forward_program
from .sum_bias import sum_bias_program


def counting(cube_cores: int) -> Programs:
    return {"count_entries": count_entries_program}


def forward(form: Form, cube_cores: int) -> Programs:
    return {"forward": partial(forward_program, form, 2 * cube_cores)}


def backward(form: Form, cube_cores: int) -> Programs:
    found: Programs = {
        "backward": partial(backward_program, form, 2 * cube_cores),
        "clear_unused": partial(clear_unused_program, form, 2 * cube_cores),
    }
    if form.has_bias:
        found["sum_bias"] = partial(sum_bias_program, form, 2 * cube_cores)
    return found


def every(cube_cores: int, **_: int) -> Programs:
    form = TYPICAL["csa"]
    return counting(cube_cores) | forward(form, cube_cores) | backward(form, cube_cores)
