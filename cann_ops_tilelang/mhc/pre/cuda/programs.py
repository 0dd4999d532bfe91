"""The CUDA kernels of mHC pre's forward pass."""

from functools import partial

from cann_ops_tilelang._cuda import HOPPER
from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.mhc.post.form import Form as PostForm
from cann_ops_tilelang.mhc.pre.cuda.plan import Form


def one_pass(form: Form, mixing: PostForm | None, channels: int, arch: str) -> Programs:
    from .one_pass.kernel import one_pass_program

    return {"one_pass": partial(one_pass_program, form, mixing, channels, arch)}


def two_passes(form: Form, aligned: bool, arch: str) -> Programs:
    from .finish import finish_program
    from .project import project_program

    return {
        "project": partial(project_program, form, aligned, arch),
        "finish": partial(finish_program, form, aligned, arch),
    }


def every(arch: str, **_: int) -> Programs:
    form = Form()
    found = two_passes(form, True, arch)
    if arch == HOPPER:
        found |= one_pass(form, None, 4096, arch)
        found["post_one_pass"] = one_pass(form, PostForm(4, True), 7168, arch)["one_pass"]
    return found
