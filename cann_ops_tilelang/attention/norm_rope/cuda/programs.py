"""The CUDA kernels of `norm_rope`."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.norm_rope.form import OUTPUT, QUERIES, Form


def forward(form: Form, in_place: bool, arch: str) -> Programs:
    from .forward import forward_program

    return {"forward": partial(forward_program, form, in_place, arch)}


def backward(form: Form, arch: str) -> Programs:
    from .backward import backward_program

    return {"backward": partial(backward_program, form, arch)}


def every(arch: str, **_: int) -> Programs:
    in_place = {"in_place": forward(OUTPUT, True, arch)["forward"]}
    return forward(QUERIES, False, arch) | backward(QUERIES, arch) | in_place
