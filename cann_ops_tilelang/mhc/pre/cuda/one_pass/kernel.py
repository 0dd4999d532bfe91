"""`mhc_pre`, with or without `mhc_post` before it, in one pass over four BF16 streams:

    r = post * x + comb^T residual, rounded                     (mix, only with `mhc_post`)
    m = weight r / sqrt(mean(r * r) + rms_eps)                  (project)
    x = sum over i of pre[i] * r[i], rounded                    (collapse)
    x = x / sqrt(mean(x * x) + rms_eps) * norm_weight           (normalize)

The weight is as large as 48 tokens, so it must stay on the chip. A cluster divides the channels,
and each CTA keeps its slice of the weight in the registers of its GEMM warps. Tiles of tokens then
stream through its shared memory, and wait there until the cluster has summed their projections.

    token warps   | mix s | collapse s-1, normalize s-2 | mix s+1 | collapse s, normalize s-1 |
                          | ready                                 ^
                          v                                       | the messages of all CTAs
    GEMM warps            | refill s-2 | project s | send --------'
                                                        | store the new streams of s |

`post` and `comb` are not needed in the loop, so all their rounds run together at the end. No
cluster waits for another, and the hardware starts the CTAs of one together.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import clusters, hoisting, tiles
from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait, warp_index
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.mhc.post.form import Form as PostForm

from ..gates import Gates
from ..plan import CLUSTER, Form
from . import exchange, gemm_warps, pairs, stages, token_warps
from .shape import STARTING_REGISTERS, STREAMS, THREADS, WARPS, Shape

_PRELUDE = clusters.PRELUDE + hoisting.PRELUDE + pairs.PRELUDE


def one_pass_program(form: Form, mixing: PostForm | None, channels: int, arch: str) -> Program:
    """The kernel takes None for each tensor that its forms lack."""
    shape, tokens = Shape(form, mixing, channels), T.dynamic("tokens")
    fused, mixes = mixing is not None, mixing is not None and mixing.mixes
    moves_registers = shape.gemm_registers > STARTING_REGISTERS

    @T.prim_func
    def mhc_one_pass(
        x: T.Tensor((tokens, channels), T.bfloat16),
        residual: T.Tensor((tokens, STREAMS, channels), T.bfloat16),
        post: T.Tensor((tokens, STREAMS), T.float32),
        comb: T.Tensor((tokens, STREAMS, STREAMS), T.float32),
        weight: T.Tensor((form.rows, STREAMS * channels), form.weight_dtype),
        scale: T.Tensor((form.gates,), T.float32),
        bias: T.Tensor((form.rows,), T.float32),
        norm_weight: T.Tensor((channels,), form.norm_dtype or "float32"),
        pre: T.Tensor((tokens, STREAMS), T.float32),
        new_residual: T.Tensor((tokens, STREAMS, channels), T.bfloat16),
        new_x: T.Tensor((tokens, channels), T.bfloat16),
        new_post: T.Tensor((tokens, STREAMS), T.float32),
        new_comb: T.Tensor((tokens, STREAMS, STREAMS), T.float32),
        new_pre: T.Tensor((tokens, STREAMS), T.float32),
        stats: T.Tensor((tokens, form.rows + 1), T.float32),
        cluster_count: T.int32,
        iterations: T.int32,
        eps: T.float32,
        rms_eps: T.float32,
        post_scale: T.float32,
        post_eps: T.float32,
    ) -> None:
        with T.Kernel(
            cluster_count * CLUSTER, threads=2 * THREADS, cluster_dims=CLUSTER, prelude=_PRELUDE
        ) as cta:
            tiles.set_passes()
            walk = stages.start_walk(shape, tokens, cluster_count, cta)
            ring, inboxes = stages.allocate(shape), exchange.allocate(shape, walk.rank)
            sources = stages.Sources(
                residual,
                x if fused else None,
                post if fused else None,
                comb if mixes else None,
                pre if form.given_pre else None,
            )
            results = new_pre, new_post, new_comb
            gates = Gates(scale, bias, *results, iterations, eps, post_scale, post_eps)
            # The shuffle tells the compiler that it is uniform, as a bulk copy's operands must be.
            warp = materialize(T.shfl_sync(warp_index(), 0))
            # Each warp waits for this before its loop, so no message precedes its mbarrier.
            T.cluster_arrive_relaxed()
            pdl_wait(arch)
            if warp < WARPS:
                if moves_registers:
                    T.inc_max_nreg(shape.gemm_registers)
                gemm_warps.run(
                    ring, walk, inboxes, warp, sources, weight, gates, rms_eps, new_residual, stats
                )
            else:
                if moves_registers:
                    T.dec_max_nreg(shape.token_registers)
                token_warps.run(
                    ring,
                    walk,
                    inboxes,
                    warp - WARPS,
                    sources,
                    gates,
                    norm_weight,
                    rms_eps,
                    new_x,
                    stats,
                )

    return mhc_one_pass
