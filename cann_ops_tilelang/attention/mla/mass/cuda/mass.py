"""Persistent, warp-specialised CTAs stream each list's keys past a query's heads.

    S = Q K^T        mass[key] += sum over the heads of exp(scale * S - lse)

There is no output to hold, so on Hopper the registers take all 128 heads, and a key is gathered
only once. A tile of keys goes round a ring of stages in shared memory (`stages.py`):

           `producer.py`                        `consumer.py`, in one team or two

    .-> gather K by cp.async  --full-->  S = Q K^T  --+->  exp, sum over 64 heads, add to `mass`
    |                                                 |
    '---------------------- empty --------------------'

One team's exponentials run beside the other's GEMM. `mass` starts as zeros, and an entry gets at
most two terms, so their order changes no bit.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import l2, lists, panels, softmax
from cann_ops_tilelang._cuda.barriers import join_team
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.cuda import keys
from cann_ops_tilelang.attention.mla.formats import BF16
from cann_ops_tilelang.attention.mla.mass.cuda import consumer, producer, stages
from cann_ops_tilelang.attention.mla.mass.cuda.plan import TEAM_THREADS, Shape
from cann_ops_tilelang.attention.mla.mass.cuda.stages import PRODUCER_THREADS, WorkItems

# With two teams, of each thread. A consumer's 144 of Q and 32 of S come on top of WGMMA's first 24.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 56, 224


def mass_program(shape: Shape, dim: int, arch: str) -> Program:
    tokens, (heads, entries) = T.dynamic("tokens", T.int64), T.dynamic("heads, entries")
    latent_type, rope_type = keys.cache_parameters(BF16)
    consumer_threads = shape.teams * TEAM_THREADS
    prelude = l2.PRELUDE + panels.PRELUDE + stages.PRELUDE

    @T.prim_func
    def mla_mass(
        q: keys.heads_parameter("q", tokens, heads),
        q_rope: keys.heads_parameter("q_rope", tokens, heads),
        latent: latent_type(),
        rope: rope_type(),
        page_factor: T.int64,
        page_shift: T.int32,
        indices: T.Tensor((tokens, entries), T.int32),
        offsets: lists.offsets_parameter(),
        words_per_offset: T.int32,
        lse: T.Tensor((tokens, heads), T.float32),
        scale: T.float32,
        mass: T.Tensor((tokens, entries), T.float32),
        ctas: T.int32,
        whole_lists: T.int32,
        splits: T.int32,
    ) -> None:
        with T.Kernel(ctas, threads=consumer_threads + PRODUCER_THREADS, prelude=prelude) as cta:
            softmax.fast_exponentials()
            ring = stages.allocate(shape, dim, arch)
            groups = (heads + shape.heads - 1) // shape.heads
            items = WorkItems(T.cast(tokens, T.int32) * groups, groups, ctas, whole_lists, splits)
            if T.get_thread_binding() < consumer_threads:
                if shape.teams == 2:
                    T.set_max_nreg(_CONSUMER_REGISTERS, 1)
                team = join_team(TEAM_THREADS, shape.teams)
                consumer.run(ring, items, cta, team, lse, scale, mass)
            else:
                if shape.teams == 2:
                    T.set_max_nreg(_PRODUCER_REGISTERS, 0)
                cache = keys.Cache(BF16, latent, rope, dim, page_factor, page_shift)
                key_lists = lists.Lists(indices, offsets, words_per_offset, cache.slot_count)
                producer.run(ring, items, cta, keys.Heads(q, q_rope, dim), cache, key_lists)

    return mla_mass
