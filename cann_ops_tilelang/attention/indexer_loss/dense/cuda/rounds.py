"""The persistent kernel that computes a chunk's row losses and its gradients.

A row's gradient needs its whole mass, and the teacher's GEMMs are too dear to run twice. So a
round keeps its tiles in the workspace between the phases of `tickets.py`:

    teacher_q, teacher_k -> masses -.                  .-> grad_q, grad_weights
                                     +-> grad_scores -+
    q, k, weights --------> scores -'   and losses     '-> grad_k

Only the device knows how many rounds the windows need. With a launch for each, the host would have
to queue enough for T * N keys.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import hoisting, panels, softmax
from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.indexer_loss.dense.contract import LATENT_DIMS
from cann_ops_tilelang.attention.indexer_loss.dense.cuda import (
    gradients,
    groups,
    head_sums,
    row_losses,
    streams,
    tickets,
)
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.head_sums import Heads
from cann_ops_tilelang.attention.indexer_loss.dense.cuda.plan import GROUP_ROWS, THREADS, TILE_KEYS

_PRELUDE = gradients.PRELUDE + hoisting.PRELUDE + panels.PRELUDE + streams.PRELUDE


def rounds_program(dim: int, teacher_dim: int, arch: str) -> Program:
    """A gradient that is not wanted has no rows, and neither have `row_weights` of 1."""
    rows, keys, heads, teacher_heads = T.dynamic("rows, keys, heads, teacher_heads")
    key_heads = 1 if teacher_dim in LATENT_DIMS else T.dynamic("key_heads")
    strips, all_groups, key_tiles = T.dynamic("strips, all_groups, key_tiles")
    weighted_rows, grad_rows, grad_keys = T.dynamic("weighted_rows, grad_rows, grad_keys")

    @T.prim_func
    def indexer_loss_dense_rounds(
        q: streams.parameter("q", rows, heads, dim),
        k: streams.parameter("k", keys, 1, dim),
        weights: T.Tensor((all_groups, heads, GROUP_ROWS), T.float32),
        teacher_q: streams.parameter("teacher_q", rows, teacher_heads, teacher_dim),
        teacher_k: streams.parameter("teacher_k", keys, key_heads, teacher_dim),
        shifts: T.Tensor((all_groups, teacher_heads, GROUP_ROWS), T.float32),
        scale: T.float32,
        starts: T.Tensor((rows,), T.int32),
        ends: T.Tensor((rows,), T.int32),
        row_weights: T.Tensor((weighted_rows,), T.float32),
        masses: T.Tensor((strips, TILE_KEYS), T.float32),
        scores: T.Tensor((strips, TILE_KEYS), T.float32),
        grad_scores: T.Tensor((strips, TILE_KEYS), T.bfloat16),
        losses: T.Tensor((rows,), T.float32),
        grad_q: T.Tensor((grad_rows, heads, dim), T.bfloat16),
        grad_weights: T.Tensor((grad_rows, heads), T.float32),
        grad_k: T.Tensor((grad_keys, dim), T.float32),
        table: groups.table_parameter(),
        state: groups.state_parameter(),
        turns: T.Tensor((key_tiles,), T.int32),
        ctas: T.int32,
    ) -> None:
        with T.Kernel(ctas, threads=THREADS, prelude=_PRELUDE):
            T.annotate_min_blocks_per_sm(1)
            softmax.fast_exponentials()
            indexer, teacher = Heads(q, k, weights), Heads(teacher_q, teacher_k, shifts)
            stored = row_losses.Strips(masses, scores, grad_scores)
            chunk = row_losses.Chunk(groups.Windows(starts, ends, keys), row_weights, losses)
            ring = streams.allocate(arch)
            pdl_wait(arch)
            head_pairs = T.Select(grad_rows > 0, (heads + 1) // 2, 0)
            queue = tickets.allocate(table, state, head_pairs, T.min(grad_keys, 1))
            while ctas > 0:  # TileLang refuses `while True`.
                hoisting.stop()
                item = tickets.draw(queue)
                group = item.group
                if item.kind == tickets.NOTHING:
                    break
                if item.kind == tickets.MASSES:
                    head_sums.compute_masses(ring, teacher, scale, group, item.number, masses)
                elif item.kind == tickets.SCORES:
                    head_sums.compute_scores(ring, indexer, group, item.number, scores, state)
                elif item.kind == tickets.ROW_LOSSES:
                    row = materialize(item.number * tickets.ITEM_ROWS + ring.warp)
                    if row < group.height:
                        row_losses.compute(stored, chunk, weights, group, row)
                else:
                    scrubs = streams.uniform(state[groups.NOT_FINITE]) != 0
                    if item.kind == tickets.QUERY_GRADIENTS:
                        head = 2 * item.number
                        gradients.of_queries(
                            ring, indexer, grad_scores, group, head, scrubs, grad_q, grad_weights
                        )
                    else:
                        tile = item.number
                        sums = gradients.of_keys(ring, indexer, grad_scores, group, tile, scrubs)
                        tickets.wait_for_earlier_groups(queue, turns, group, tile)
                        gradients.add_to_keys(ring, sums, group.first_key(tile), grad_k)
                        tickets.admit_later_groups(turns, group, tile)
                tickets.finish(queue)
            streams.close(ring)

    return indexer_loss_dense_rounds
