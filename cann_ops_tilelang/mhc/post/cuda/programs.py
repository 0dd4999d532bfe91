"""mHC post's CUDA kernels."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.mhc.post.cuda.plan import threads_for
from cann_ops_tilelang.mhc.post.form import TYPICAL, Form


def forward(form: Form, aligned: bool, arch: str) -> Programs:
    from .forward import forward_program

    return {"forward": partial(forward_program, form, aligned, arch)}


def backward(form: Form, aligned: bool, threads: int, arch: str) -> Programs:
    from .backward import backward_program

    return {"backward": partial(backward_program, form, aligned, threads, arch)}


def every(arch: str, **_: int) -> Programs:
    found: Programs = {}
    for form in TYPICAL:
        both = forward(form, True, arch) | backward(form, True, threads_for(form, 7168), arch)
        prefix = "" if form.mixes else "identity_"
        found |= {prefix + name: trace for name, trace in both.items()}
    return found
