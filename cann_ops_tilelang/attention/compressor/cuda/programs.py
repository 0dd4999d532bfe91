"""The CUDA kernels of `compress_kv`."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.compressor.form import TYPICAL, Form


def counting(arch: str) -> Programs:
    from .count_entries import count_entries_program

    return {"count_entries": partial(count_entries_program, arch)}


def forward(form: Form, arch: str) -> Programs:
    from .forward import forward_program

    return {"forward": partial(forward_program, form, arch)}


def backward(form: Form, arch: str) -> Programs:
    from .backward import backward_program
    from .clear_unused import clear_unused_program
    from .sum_bias import sum_bias_program

    found: Programs = {
        "backward": partial(backward_program, form, arch),
        "clear_unused": partial(clear_unused_program, form, arch),
    }
    if form.has_bias:
        found["sum_bias"] = partial(sum_bias_program, form, arch)
    return found


def every(arch: str, **_: int) -> Programs:
    return counting(arch) | {
        f"{label}_{name}": trace
        for label, form in TYPICAL.items()
        for name, trace in (forward(form, arch) | backward(form, arch)).items()
    }
