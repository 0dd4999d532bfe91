"""The forward pass. Every pipe of an AI core works on a different tile of keys.

    S = Q K^T        P = softmax(scale * S)        out = P V

Q is a group of one query's heads, K has the rows that the query lists, and V is K's first 512
columns.

    K      GM -MTE2-> UB -V-> UB -MTE3-> L1                  `_ascend/sparse/keys.py`
    S      L1 -MTE1-> L0 -M-> L0C -FIX-> UB                  `cube.py`
    P      UB -V-> UB -MTE3-> L1                             `softmax.py`
    P V    L1 -MTE1-> L0 -M-> L0C -FIX-> UB -V-> UB          `cube.py`, `output.py`

The tiles of all of a core's queries form one stream, so the pipeline fills and drains only once.
With split-KV, each split leaves a row of `partial_out` and of `statistics` for `combine.py`.
"""

import functools
from dataclasses import dataclass

import tilelang.ascend.language as T

from cann_ops_tilelang._ascend.dialect import schedule_by_hand
from cann_ops_tilelang._ascend.sparse.keys import Cache, KeyLoader, rows_parameter
from cann_ops_tilelang._ascend.sparse.steps import Heads, Step, WorkItems, walk
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.contract import PLANES
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, CacheFormat

from .cube import CubeCore
from .exchange import Exchange
from .fetched import Fetched
from .output import Output
from .plan import TILE
from .softmax import Softmax


@dataclass(frozen=True)
class _VectorCore:
    loader: KeyLoader
    softmax: Softmax
    output: Output
    depth: int = 6

    def visit(self, *steps: Step) -> None:
        """The softmax comes first: the cube core is waiting for P, and has its next keys."""
        listed, fetched, sent, _in_l1, scored, summed = steps
        self.loader.fetch_places(listed)
        self.softmax.visit(scored)
        self.output.visit(summed)
        self.loader.pass_on(fetched, sent)


@functools.cache
def attend_program(
    group: int, dim: int, cache_format: CacheFormat, has_extra: bool, cores: int
) -> Program:
    """Without `has_extra`, the three parameters of a second list are not read."""
    queries, heads, parts, width = T.dynamic("queries, heads, parts, width")
    rows, split_rows, sink_count = T.dynamic("rows, split_rows, sink_count")
    extra_parts, extra_width = T.dynamic("extra_parts, extra_width")
    plane_stride = T.dynamic("plane_stride", "int64")

    @T.prim_func
    def mla_attend(
        out: T.Tensor((queries, heads, LATENT_DIM), "bfloat16"),
        partial_out: T.Tensor((split_rows, heads, LATENT_DIM), "float32"),
        statistics: T.StridedTensor((PLANES, rows, heads), (plane_stride, heads, 1), "float32"),
        q: T.Tensor((queries, heads, dim), "bfloat16"),
        latent: rows_parameter("latent"),
        rope: rows_parameter("rope"),
        places: T.Tensor((queries, parts, width), "uint32"),
        lengths: T.Tensor((queries,), "int32"),
        extra_kv: rows_parameter("extra_kv"),
        extra_places: T.Tensor((queries, extra_parts, extra_width), "uint32"),
        extra_lengths: T.Tensor((queries,), "int32"),
        sinks: T.Tensor((sink_count,), "float32"),
        has_sinks: T.int32,
        scale: T.float32,
        splits: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            exchange = Exchange(group)
            items = WorkItems(
                lengths, TILE, T.ceildiv(heads, group), splits, extra_lengths if has_extra else None
            )
            cube = CubeCore(q, exchange, group)

            with T.Cube():
                cube.start()
                walk(items, core, cores, cube)
                cube.end()

            with T.Vector() as half:
                fetched = Fetched(TILE // 2, dim, cache_format)
                targets = (exchange.latent, exchange.rope)[: 1 + fetched.has_rope]
                second = Cache(extra_kv, extra_kv, extra_places) if has_extra else None
                loader = KeyLoader(half, Cache(latent, rope, places), fetched, targets, second)
                softmax = Softmax(Heads(half, group, heads), exchange, statistics, scale)
                output = Output(softmax, loader.outbox, out, partial_out)
                softmax.start(sinks, has_sinks)
                output.start()
                walk(items, core, cores, _VectorCore(loader, softmax, output))

    return mla_attend
