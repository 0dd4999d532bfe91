"""XAttention's CUDA kernels. `block_rows` is the number of strided rows in a block."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.xattention.cuda.plan import AttentionForm


def estimate(
    dtype: str, dim: int, stride: int, block_rows: int, capped: bool, arch: str
) -> Programs:
    from .block_masses import block_masses_program
    from .block_sums import block_sums_program

    return choice(arch) | {
        "block_masses": partial(block_masses_program, dtype, dim, stride, block_rows, capped, arch),
        "block_sums": partial(block_sums_program, block_rows),
    }


def attention(form: AttentionForm, arch: str) -> Programs:
    from .attention import attention_program

    return {"attention": partial(attention_program, form, arch)}


def scores(dtype: str, dim: int, stride: int, arch: str) -> Programs:
    from .scores import scores_program

    return {"scores": partial(scores_program, dtype, dim, stride, arch)}


def statistics(arch: str) -> Programs:
    from .row_stats import merge_stats_program, partial_stats_program

    return {"partial_stats": partial_stats_program, "merge_stats": merge_stats_program}


def normalising(block_rows: int, arch: str) -> Programs:
    from .normalise import normalise_program

    return {"normalise": partial(normalise_program, block_rows)}


def choice(arch: str) -> Programs:
    from .choose_blocks import choose_program

    return {"choose_blocks": choose_program}


def every(arch: str, dim: int = 128, **_: int) -> Programs:
    dtype, block_size, stride = "bfloat16", 128, 8
    return (
        estimate(dtype, dim, stride, block_size // stride, False, arch)
        | attention(AttentionForm(dtype, dim, dim, block_size, False), arch)
        | scores(dtype, dim, stride, arch)
        | statistics(arch)
        | normalising(block_size // stride, arch)
    )
