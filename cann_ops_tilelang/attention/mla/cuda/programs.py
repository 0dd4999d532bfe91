"""Sparse MLA's CUDA kernels."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.mla.cuda import plan
from cann_ops_tilelang.attention.mla.formats import BF16, FP8_DS_MLA, KEY_DIM, CacheFormat


def writer(cache_format: CacheFormat, index_dtype: str, arch: str) -> Programs:
    from .store import store_program

    return {"store": partial(store_program, cache_format, index_dtype, arch)}


def forward(group_heads: int, dim: int, cache_format: CacheFormat, arch: str) -> Programs:
    from .attend import attend_program
    from .combine import combine_program

    return {
        "attend": partial(attend_program, group_heads, dim, cache_format, arch),
        "combine": partial(combine_program, arch),
    }


def backward(group_heads: int, dim: int, arch: str) -> Programs:
    """Only a BF16 cache has a backward pass."""
    from .gradients import gradients_program
    from .order import order_program
    from .sink_gradient import sink_gradient_program

    return {
        "order": order_program,
        "gradients": partial(gradients_program, group_heads, dim, arch),
        "sink_gradient": sink_gradient_program,
    }


def every(arch: str, **_: int) -> Programs:
    many, few = (plan.group_heads(heads, arch) for heads in (128, 16))
    listed = writer(BF16, "int64", arch)
    listed |= forward(many, KEY_DIM, BF16, arch) | backward(many, KEY_DIM, arch)
    listed["gradients_few_heads"] = backward(few, KEY_DIM, arch)["gradients"]
    listed["attend_fp8_few_heads"] = forward(few, KEY_DIM, FP8_DS_MLA, arch)["attend"]
    listed["store_fp8"] = writer(FP8_DS_MLA, "int64", arch)["store"]
    return listed
