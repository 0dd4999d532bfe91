"""Sparse MLA's CUDA kernels."""

from functools import partial

from cann_ops_tilelang._cuda import has_fp8
from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.mla.cache import KEY_DIM
from cann_ops_tilelang.attention.mla.cuda import plan


def writer(quantized: bool, index_dtype: str, arch: str) -> Programs:
    from .store import store_program

    return {"store": partial(store_program, quantized, index_dtype, arch)}


def forward(group: int, dim: int, quantized: bool, arch: str) -> Programs:
    from .attend import attend_program
    from .merge import merge_program

    return {
        "attend": partial(attend_program, group, dim, quantized, arch),
        "merge": partial(merge_program, arch),
    }


def backward(group: int, dim: int, arch: str) -> Programs:
    from .gradients import gradients_program
    from .order import order_program
    from .sink_gradient import sink_gradient_program

    return {
        "order": order_program,
        "gradients": partial(gradients_program, group, dim, arch),
        "sink_gradient": sink_gradient_program,
    }


def every(arch: str, **_: int) -> Programs:
    many, few = (plan.head_group(heads, arch) for heads in (128, 16))
    listed = writer(False, "int64", arch)
    listed |= forward(many, KEY_DIM, False, arch) | backward(many, KEY_DIM, arch)
    listed["gradients_few_heads"] = backward(few, KEY_DIM, arch)["gradients"]
    if has_fp8(arch):
        listed["attend_fp8_few_heads"] = forward(few, KEY_DIM, True, arch)["attend"]
        listed["store_fp8"] = writer(True, "int64", arch)["store"]
    return listed
