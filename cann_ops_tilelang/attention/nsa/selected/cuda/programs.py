"""The selected branch's CUDA kernels."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.nsa.contract import DEFAULTS
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import Blocks


def forward(heads: Heads, blocks: Blocks, arch: str) -> Programs:
    from cann_ops_tilelang._cuda.clear import clear_program

    from . import combine, key_major, query_major, route

    return {
        "blocks_forward": partial(query_major.blocks_forward_program, heads, blocks, arch),
        "clear": partial(clear_program, arch),
        "route": partial(route.route_program, blocks),
        "partial_forward": partial(key_major.partial_forward_program, heads, blocks, arch),
        "combine_outputs": partial(combine.combine_program, heads, blocks, weighted=True),
    }


def backward(heads: Heads, blocks: Blocks, arch: str) -> Programs:
    from . import combine, preprocess, route

    return _gradients(heads, blocks, arch) | {
        "preprocess": partial(preprocess.preprocess_program, heads.dim, heads.dtype),
        "route": partial(route.route_program, blocks),
        "combine_gradients": partial(combine.combine_program, heads, blocks, weighted=False),
    }


def backward_beside_window(heads: Heads, blocks: Blocks, arch: str) -> Programs:
    """For `native`, which has its own preprocess, and adds up the partial rows itself."""
    from . import route

    return _gradients(heads, blocks, arch) | {
        "route": partial(route.route_program, blocks, writes_near=True),
    }


def _gradients(heads: Heads, blocks: Blocks, arch: str) -> Programs:
    from cann_ops_tilelang._cuda.clear import clear_program

    from .convert import convert_program
    from .key_gradients import blocks_key_gradients_program
    from .query_gradient import blocks_query_gradient_program

    return {
        "clear": partial(clear_program, arch),
        "blocks_key_gradients": partial(blocks_key_gradients_program, heads, blocks, arch),
        "convert_key_gradients": partial(convert_program, heads.dim, heads.dtype),
        "blocks_query_gradient": partial(blocks_query_gradient_program, heads, blocks, arch),
    }


def every(arch: str, dim: int = 128, **_: int) -> Programs:
    heads = Heads(kv=8, group=4, dim=dim, dtype="bfloat16")
    blocks = Blocks(DEFAULTS.block_size, DEFAULTS.topk)
    return (
        forward(heads, blocks, arch)
        | backward(heads, blocks, arch)
        | backward_beside_window(heads, blocks, arch)
    )
