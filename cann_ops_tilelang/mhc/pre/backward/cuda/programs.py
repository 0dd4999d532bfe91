"""The CUDA kernels of `mhc_pre`'s backward pass."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.mhc.pre.backward.cuda.form import Form


def backward(form: Form, arch: str) -> Programs:
    from .dots import dots_program
    from .gates import gates_program
    from .project import project_program
    from .sinkhorn import sinkhorn_program
    from .sums import sums_program

    listed = [
        ("sinkhorn", sinkhorn_program, form.given.comb),
        ("dots", dots_program, form.runs_dots),
        ("gates", gates_program, True),
        ("project", project_program, form.runs_project),
        ("sums", sums_program, form.runs_sums),
    ]
    return {name: partial(program, form, arch) for name, program, runs in listed if runs}


def every(arch: str, **_: int) -> Programs:
    return backward(Form(), arch)
