"""NSA's CUDA kernels."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.nsa.contract import DEFAULTS, Settings
from cann_ops_tilelang.attention.nsa.cuda.plan import Blocks, Heads


def selected_forward(heads: Heads, blocks: Blocks, arch: str) -> Programs:
    from cann_ops_tilelang._cuda.clear import clear_program

    from . import key_major, partials, query_major, routing, sequences

    return {
        "list_sequences": partial(sequences.list_program, arch),
        "blocks_forward": partial(query_major.forward_program, heads, blocks, arch),
        "clear": partial(clear_program, arch),
        "route": partial(routing.route_program, blocks),
        "partial_forward": partial(key_major.partial_forward_program, heads, blocks, arch),
        "merge_outputs": partial(partials.merge_program, heads, blocks, weighted=True),
    }


def selected_backward(heads: Heads, blocks: Blocks, arch: str) -> Programs:
    from cann_ops_tilelang._cuda.clear import clear_program

    from . import key_gradients, partials, query_gradient, routing, row_terms

    return {
        "row_terms": partial(row_terms.plain_program, heads.dim, heads.dtype),
        "blocks_query_gradient": partial(query_gradient.blocks_program, heads, blocks, arch),
        "clear": partial(clear_program, arch),
        "route": partial(routing.route_program, blocks),
        "blocks_key_gradients": partial(key_gradients.blocks_gradient_program, heads, blocks, arch),
        "merge_gradients": partial(partials.merge_program, heads, blocks, weighted=False),
        "narrow_sums": partial(key_gradients.narrow_program, heads.dim, heads.dtype),
    }


def native_forward(heads: Heads, settings: Settings, arch: str) -> Programs:
    from . import choose_blocks, query_major

    return selected_forward(heads, Blocks(settings.block_size, settings.topk), arch) | {
        "band_forward": partial(query_major.forward_program, heads, None, arch),
        "choose_blocks": partial(choose_blocks.choose_program, heads, settings, arch),
    }


def native_backward(heads: Heads, blocks: Blocks, arch: str) -> Programs:
    from . import key_gradients, query_gradient, routing, row_terms

    selected = selected_backward(heads, blocks, arch)
    del selected["row_terms"], selected["merge_gradients"]
    return selected | {
        "gated_row_terms": partial(row_terms.gated_program, heads.dim, heads.dtype),
        "route": partial(routing.route_program, blocks, writes_near=True),
        "bands_query_gradient": partial(query_gradient.bands_program, heads, blocks, arch),
        "band_key_gradients": partial(key_gradients.band_gradient_program, heads, arch),
    }


def gating(dim: int, dtype: str, arch: str) -> Programs:
    from . import gates

    return {"gate_gradient": partial(gates.gradient_program, dim, dtype)}


def extending(heads: Heads, settings: Settings, arch: str) -> Programs:
    from . import append, decode, decode_blocks, sequences

    return {
        "list_sequences": partial(sequences.list_program, arch),
        "stage": partial(append.stage_program, heads, settings, arch),
        "write_entries": partial(append.write_entries_program, heads, settings, arch),
        "decode_entries": partial(decode.entries_program, heads, settings, arch),
        "decode_blocks": partial(decode_blocks.choose_program, heads, settings, arch),
        "decode_tokens": partial(decode.tokens_program, heads, settings, arch),
        "decode_merge": partial(decode.merge_program, heads.dim, heads.dtype, arch),
    }


def committing(kv_heads: int, dim: int, dtype: str, out_dtype: str, arch: str) -> Programs:
    from . import append

    return {"commit": partial(append.commit_program, kv_heads, dim, dtype, out_dtype, arch)}


def rows(dim: int, dtype: str, arch: str) -> Programs:
    from . import positions, windows

    return {
        "unfold": partial(windows.unfold_program, dim, dtype),
        "fold": partial(windows.fold_program, dim, dtype),
        "rotate": partial(positions.rotate_program, dim, dtype),
    }


def locating(arch: str) -> Programs:
    from . import positions, sequences

    return {
        "list_sequences": partial(sequences.list_program, arch),
        "locate": positions.locate_program,
    }


def every(arch: str, dim: int = 128, **_: int) -> Programs:
    heads = Heads(kv=8, group=4, dim=dim, dtype="bfloat16")
    blocks = Blocks(DEFAULTS.block_size, DEFAULTS.topk)
    return (
        native_forward(heads, DEFAULTS, arch)
        | selected_backward(heads, blocks, arch)
        | native_backward(heads, blocks, arch)
        | gating(dim, heads.dtype, arch)
        | extending(heads, DEFAULTS, arch)
        | committing(heads.kv, dim, heads.dtype, heads.dtype, arch)
        | rows(dim, heads.dtype, arch)
        | locating(arch)
    )
