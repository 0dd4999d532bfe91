"""The forward pass. Every pipe of an AI core works on a different tile of keys:

    keys     GM -MTE2-> UB -V-> UB -MTE3-> L1                  `keys.py`
    scores   L1 -MTE1-> L0 -M-> L0C -FIX-> UB                  `cube.py`
    weights  UB -V-> UB -MTE3-> L1                             `softmax.py`
    sums     L1 -MTE1-> L0 -M-> L0C -FIX-> UB -V-> UB          `cube.py`, `output.py`

The tiles of all of a core's queries form one stream, so the pipeline fills and drains only once.
"""

import functools
from dataclasses import dataclass

import tilelang.ascend.language as T

from cann_ops_tilelang._ascend.dialect import schedule_by_hand
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.mla.cache import LATENT_DIM
from cann_ops_tilelang.attention.mla.contract import PLANES

from .cube import CubeCore
from .keys import Cache, KeyLoader
from .output import Output
from .softmax import Heads, Softmax
from .steps import Exchange, Items, Step, walk


@dataclass(frozen=True)
class _VectorCore:
    loader: KeyLoader
    softmax: Softmax
    output: Output
    depth: int = 6

    def visit(self, *steps: Step) -> None:
        """The cube waits for the weights, so they come first. It has the next keys already."""
        listed, fetched, sent, _in_l1, weighed, added = steps
        self.loader.fetch_places(listed)
        self.softmax.visit(weighed)
        self.output.visit(added)
        self.loader.pass_on(fetched, sent)


@functools.cache
def attend_program(group: int, dim: int, quantized: bool, cores: int) -> Program:
    """With several splits, each leaves a row of `partials` and of `statistics` for the merge."""
    queries, heads, parts, width = T.dynamic("queries, heads, parts, width")
    rows, split_rows, sink_count = T.dynamic("rows, split_rows, sink_count")
    plane_stride = T.dynamic("plane_stride", "int64")

    def by_place(name: str) -> T.Buffer:
        shape, unit = T.dynamic(f"{name}_places, {name}_bytes"), T.dynamic(f"{name}_unit", "int64")
        return T.StridedTensor(shape, (unit, 1), "uint8")

    @T.prim_func
    def mla_attend(
        out: T.Tensor((queries, heads, LATENT_DIM), "bfloat16"),
        partials: T.Tensor((split_rows, heads, LATENT_DIM), "float32"),
        statistics: T.StridedTensor((PLANES, rows, heads), (plane_stride, heads, 1), "float32"),
        q: T.Tensor((queries, heads, dim), "bfloat16"),
        latent: by_place("latent"),
        rope: by_place("rope"),
        places: T.Tensor((queries, parts, width), "uint32"),
        lengths: T.Tensor((queries,), "int32"),
        sinks: T.Tensor((sink_count,), "float32"),
        has_sinks: T.int32,
        scale: T.float32,
        splits: T.int32,
    ) -> None:
        schedule_by_hand()
        with T.Kernel(cores) as core:
            exchange, items = Exchange(group), Items(lengths, T.ceildiv(heads, group), splits)
            cube = CubeCore(q, exchange, group)

            with T.Cube():
                cube.start()
                walk(items, core, cores, cube)
                cube.end()

            with T.Vector() as half:
                loader = KeyLoader(half, Cache(latent, rope, places), dim, quantized, exchange)
                softmax = Softmax(Heads(half, group, heads), exchange, statistics, scale)
                output = Output(softmax, loader.outbox, out, partials)
                softmax.start(sinks, has_sinks)
                output.start()
                walk(items, core, cores, _VectorCore(loader, softmax, output))

    return mla_attend
