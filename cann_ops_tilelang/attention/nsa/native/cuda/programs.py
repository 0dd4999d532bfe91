"""The CUDA kernels of `native_sparse_attention`, less those of its selected branch."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.nsa.contract import DEFAULTS, Settings
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import Blocks


def forward(heads: Heads, settings: Settings, arch: str) -> Programs:
    from .band_forward import band_forward_program
    from .choose_blocks import choose_blocks_program

    return {
        "band_forward": partial(band_forward_program, heads, arch),
        "choose_blocks": partial(choose_blocks_program, heads, settings, arch),
    }


def gate_gradient(dim: int, dtype: str, arch: str) -> Programs:
    from .gate_gradient import gate_gradient_program

    return {"gate_gradient": partial(gate_gradient_program, dim, dtype)}


def backward(heads: Heads, blocks: Blocks, arch: str) -> Programs:
    from .key_gradients import band_key_gradients_program
    from .preprocess import gated_preprocess_program
    from .query_gradient import bands_query_gradient_program

    return {
        "gated_preprocess": partial(gated_preprocess_program, heads.dim, heads.dtype),
        "bands_query_gradient": partial(bands_query_gradient_program, heads, blocks, arch),
        "band_key_gradients": partial(band_key_gradients_program, heads, arch),
    }


def every(arch: str, dim: int = 128, **_: int) -> Programs:
    heads = Heads(kv=8, group=4, dim=dim, dtype="bfloat16")
    blocks = Blocks(DEFAULTS.block_size, DEFAULTS.topk)
    return (
        forward(heads, DEFAULTS, arch)
        | gate_gradient(dim, heads.dtype, arch)
        | backward(heads, blocks, arch)
    )
