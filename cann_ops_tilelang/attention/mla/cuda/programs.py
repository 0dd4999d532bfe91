"""Sparse MLA's CUDA kernels."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.mla.cuda import plan
from cann_ops_tilelang.attention.mla.formats import (
    BF16,
    FP8_DS_MLA,
    FP8_V4,
    KEY_DIM,
    LATENT_DIM,
    CacheFormat,
)


def writer(cache_format: CacheFormat, index_dtype: str, arch: str) -> Programs:
    from .store import store_program

    return {"store": partial(store_program, cache_format, index_dtype, arch)}


def forward(
    group_heads: int, dim: int, cache_format: CacheFormat, has_extra: bool, arch: str
) -> Programs:
    from .attend import attend_program
    from .combine import combine_program

    return {
        "attend": partial(attend_program, group_heads, dim, cache_format, has_extra, arch),
        "combine": partial(combine_program, arch),
    }


def backward(
    group_heads: int, dim: int, has_extra: bool, deterministic: bool, arch: str
) -> Programs:
    """Only a BF16 cache has a backward pass."""
    from cann_ops_tilelang._cuda.fixed_point import round_program

    from .gradients import gradients_program
    from .key_bounds import key_bounds_program
    from .order import order_program
    from .round_keys import round_keys_program
    from .sink_gradient import sink_gradient_program

    listed: Programs = {
        "order": order_program,
        "gradients": partial(gradients_program, group_heads, dim, has_extra, deterministic, arch),
        "sink_gradient": sink_gradient_program,
    }
    if deterministic:
        listed["key_bounds"] = partial(key_bounds_program, group_heads, dim, has_extra, arch)
        listed["round_sums"] = round_program
    else:
        listed["round_keys"] = round_keys_program
    return listed


def every(arch: str, **_: int) -> Programs:
    many, few = (plan.group_heads(heads, arch) for heads in (128, 16))
    listed = writer(BF16, "int64", arch)
    listed |= forward(many, KEY_DIM, BF16, False, arch)
    listed |= backward(many, KEY_DIM, False, False, arch)
    few_heads = backward(few, KEY_DIM, True, True, arch)
    listed |= {name: few_heads[name] for name in ("key_bounds", "round_sums")}
    listed["gradients_few_heads_deterministic"] = few_heads["gradients"]
    listed["attend_fp8_few_heads"] = forward(few, KEY_DIM, FP8_DS_MLA, False, arch)["attend"]
    fewest = plan.forward_heads(8, arch)
    listed["attend_v4_8_heads"] = forward(fewest, LATENT_DIM, FP8_V4, True, arch)["attend"]
    listed["store_fp8"] = writer(FP8_V4, "int64", arch)["store"]
    return listed
