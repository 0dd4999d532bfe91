"""The main loop of the forward pass. It is query-major: a CTA holds queries, and keys stream past.

For each tile of keys that its walk gives, as in FlashAttention:

    S = Q K^T        P = exp(scale * (S - row_max)), where visible        O = rescale * O + P V

Q stays in shared memory. K and V pass through two stages, where the GPU has room:

    cp.async       | K and V of the next tile, into the other stage |
    tensor cores   | Q K^T |                          |     P V     |
    CUDA cores     |       | online softmax, rescale O |            |
"""

from collections.abc import Callable
from dataclasses import dataclass

import tilelang.language as T

from cann_ops_tilelang._cuda import LOG2_E, softmax, tiles
from cann_ops_tilelang._cuda.primitives import Buffer, Expr, materialize
from cann_ops_tilelang._cuda.tiles import HALVES, own_row
from cann_ops_tilelang.attention.nsa.cuda import row_statistics
from cann_ops_tilelang.attention.nsa.cuda.query_tiles import KeyStream, QueryRows, key_stages
from cann_ops_tilelang.attention.nsa.cuda.shapes import TILE, Heads
from cann_ops_tilelang.attention.nsa.cuda.walk import DONE, Walk


@dataclass(frozen=True)
class Tiles:
    q: Buffer  # in shared memory. The output leaves through it, and is still there afterwards.
    scores: Buffer
    probabilities: Buffer
    values: Buffer


def cta_rows(wanted: int, arch: str) -> int:
    """A GPU with shared memory for one stage of keys has room for one warpgroup's queries."""
    return min(wanted, TILE * tiles.stage_count(arch))


@T.macro
def allocate(heads: Heads, rows: int, tile_keys: int) -> Tiles:
    softmax.fast_exponentials()
    T.annotate_min_blocks_per_sm(2)
    q_tile = tiles.operand(1, rows, heads.dim, heads.dtype)
    scores, values = tiles.accumulator(rows, tile_keys), tiles.accumulator(rows, heads.dim)
    probabilities = T.alloc_fragment((rows, tile_keys), heads.dtype)
    return Tiles(q_tile, scores, probabilities, values)


@T.macro
def attend(
    held: Tiles,
    rows: QueryRows,
    walk: Walk,
    k: Buffer,
    v: Buffer,
    scale: Expr,
    update: Callable[..., None],
    arch: str,
) -> softmax.Softmax:
    """The fetch of `held.q` must have begun. `update` is one of the two in `_cuda.softmax`."""
    keys = KeyStream(rows, walk, k, v, *key_stages(rows.heads, int(held.scores.shape[1]), arch))
    pipeline = tiles.start_pipeline(arch, keys.k, keys.fetch_upcoming)
    state = softmax.start(materialize(scale * LOG2_E))
    T.clear(held.values)
    while walk.upcoming[0] != DONE:
        walk.advance()
        pipeline.begin_step()
        stage = pipeline.stage
        tiles.start_dots(held.q[0, :, :], keys.k[stage, :, :], held.scores, arch)
        pipeline.behind_gemms()
        visible = [walk.visible(half) for half in HALVES]
        tiles.finish_gemms(arch, held.scores)
        update(state, held.scores, visible)
        softmax.rescale_output(state, held.values)
        T.copy(held.scores, held.probabilities)
        tiles.start_gemm(held.probabilities, keys.v[stage, :, :], held.values, arch)
        tiles.finish_gemms(arch, held.values)
        pipeline.end_step()
    return state


@T.macro
def store(
    held: Tiles, rows: QueryRows, state: softmax.Softmax, out: Buffer, statistics: Buffer
) -> None:
    results = [softmax.finish(state, half) for half in HALVES]
    for half in HALVES:
        index, exists = rows.locate(own_row(half))
        if exists & tiles.is_first_in_quad():
            row_statistics.store(statistics, index, results[half].origin, results[half].lse)
    tiles.store(held.values, (results[0].factor, results[1].factor), held.q, out, rows.locate)
