"""Sparse MLA's CUDA kernels."""

from functools import partial

from cann_ops_tilelang._cuda import AMPERE
from cann_ops_tilelang._programs import Programs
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


def backward(group: int, summed_heads: int, dim: int, arch: str) -> Programs:
    from .key_gradient import key_gradient_program
    from .query_gradient import query_gradient_program
    from .sink_gradient import sink_gradient_program

    return {
        "query_gradient": partial(query_gradient_program, group, dim, arch),
        "key_gradient": partial(key_gradient_program, summed_heads, dim, arch),
        "sink_gradient": sink_gradient_program,
    }


def every(arch: str, **_: int) -> Programs:
    """Ampere has no FP8."""
    listed = writer(False, "int64", arch)
    for label, heads in (("", 128), ("_16_heads", 16)):
        group = plan.head_group(heads, arch)
        passes = forward(group, KEY_DIM, False, arch)
        passes |= backward(group, plan.summed_heads(heads, arch), KEY_DIM, arch)
        if arch != AMPERE:
            passes["attend_fp8"] = forward(group, KEY_DIM, True, arch)["attend"]
        listed |= {
            name + label: trace
            for name, trace in passes.items()
            if not label or name not in ("merge", "sink_gradient")
        }
    if arch != AMPERE:
        listed["store_fp8"] = writer(True, "int64", arch)["store"]
    return listed
