"""Lower a kernel to source without CANN, and check that it fits on chip, which TileLang doesn't."""

import functools
import math
from dataclasses import dataclass

import tilelang
from tilelang import tvm
from tilelang.backend.target import determine_target
from tilelang.transform.pass_config import normalize_pass_configs

from cann_ops_tilelang._jit.programs import Program

_KIB = 1024
CAPACITY = {
    "UB": 248 * _KIB,
    "L1": 512 * _KIB,
    "L0A": 64 * _KIB,
    "L0B": 64 * _KIB,
    "L0C": 256 * _KIB,
}
_SIMT_CACHE = 32 * _KIB  # of UB, taken by any kernel with a SIMT region

_MEMORIES = {
    "shared": "UB",
    "shared.l1": "L1",
    "shared.l0a": "L0A",
    "shared.l0b": "L0B",
    "shared.l0c": "L0C",
}


@dataclass(frozen=True)
class Lowered:
    name: str
    source: str
    blocks: tvm.tirx.PrimExpr  # the size of the grid
    memory: dict[str, int]  # bytes, by the names in CAPACITY


@functools.cache
def lower(program: Program, target: str = "ascend") -> Lowered:
    """Raises ValueError if the kernel needs more of an on-chip memory than there is."""
    options = normalize_pass_configs(dict(program.attrs.get("tilelang_pass_configs", {})))
    resolved = determine_target(target, return_object=True)
    with tvm.transform.PassContext(opt_level=3, config=options), resolved:
        artifact = tilelang.lower(program, target=resolved)
    kernels = list(artifact.device_mod.functions.values())
    if len(kernels) != 1:
        raise ValueError(f"a program must hold one T.Kernel, got {len(kernels)}")
    name = str(program.attrs["global_symbol"])

    needed = dict.fromkeys(CAPACITY, 0)
    available = dict(CAPACITY)

    def visit(node: object) -> None:
        if isinstance(node, tvm.tirx.AllocBuffer):
            buffer = node.buffer
            if memory := _MEMORIES.get(buffer.scope().removesuffix(".dyn")):
                bits = math.prod(map(int, buffer.shape)) * buffer.dtype.bits * buffer.dtype.lanes
                needed[memory] += bits // 8
        elif isinstance(node, tvm.tirx.SBlock) and node.name_hint == "SIMT_VF":
            available["UB"] = CAPACITY["UB"] - _SIMT_CACHE

    tvm.tirx.stmt_functor.post_order_visit(kernels[0].body, visit)
    for memory, size in needed.items():
        if size > available[memory]:
            raise ValueError(
                f"{name} needs {size} bytes of {memory}, but a core has {available[memory]}"
            )
    blocks = kernels[0].attrs["thread_extent"]["blockIdx.x"]
    return Lowered(name, str(artifact.kernel_source), blocks, needed)
