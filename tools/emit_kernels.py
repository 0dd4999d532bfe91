"""Write kernels' source for CMakeLists.txt, or tell it what there is to build."""

import argparse
from pathlib import Path
from typing import Any

from tilelang import env
from tilelang.contrib.bisheng import get_bisheng_compile_options

from cann_ops_tilelang import _cuda
from cann_ops_tilelang._ascend.lowering import lower
from cann_ops_tilelang.attention.hisa.ascend import launcher as hisa_ascend
from cann_ops_tilelang.attention.hisa.contract import BLOCK_SIZES, HEAD_COUNTS, HEAD_DIMS, Settings
from cann_ops_tilelang.attention.hisa.cuda import launcher as hisa_cuda
from cann_ops_tilelang.attention.nsa.contract import DEFAULTS
from cann_ops_tilelang.attention.nsa.cuda import kernels as nsa_cuda
from cann_ops_tilelang.attention.nsa.cuda.plan import Blocks, Heads
from cann_ops_tilelang.attention.xattention.cuda import launcher as xattention_cuda
from cann_ops_tilelang.mhc.ascend import launcher as mhc_ascend
from cann_ops_tilelang.mhc.cuda import launcher as mhc_cuda
from cann_ops_tilelang.testing._model import build as model
from cann_ops_tilelang.testing._model.translate import translate

MHC_STREAMS, MHC_CHANNELS = 4, 7168


def ascend_programs(args: argparse.Namespace) -> dict[str, Any]:
    hisa = hisa_ascend.programs(args.heads, args.dim, args.block_size, args.cube_cores)
    return named(hisa=hisa, mhc=mhc_ascend.programs(MHC_STREAMS, args.cube_cores))


def cuda_programs(args: argparse.Namespace) -> dict[str, Any]:
    hisa = hisa_cuda.programs(args.heads, args.dim, Settings(args.block_size), args.cuda_arch)
    xattention = xattention_cuda.programs("bfloat16", args.dim, 128, 8, args.cuda_arch)
    heads = Heads(kv=8, group=4, dim=args.dim, dtype="bfloat16")
    nsa = (
        nsa_cuda.native_forward(heads, DEFAULTS, args.cuda_arch)
        | nsa_cuda.native_backward(
            heads, Blocks(DEFAULTS.block_size, DEFAULTS.topk), args.cuda_arch
        )
        | nsa_cuda.compression(heads.dim, heads.dtype, args.cuda_arch)
        | nsa_cuda.rotation(heads.dim, heads.dtype, args.cuda_arch)
        | nsa_cuda.locating(args.cuda_arch)
    )
    mhc = mhc_cuda.programs(MHC_STREAMS, MHC_CHANNELS, args.cuda_arch)
    return named(hisa=hisa, nsa=nsa, xattn=xattention, mhc=mhc)


def named(**by_op: dict[str, Any]) -> dict[str, Any]:
    return {f"{op}_{name}": each for op in by_op for name, each in by_op[op].items()}


def describe(args: argparse.Namespace) -> None:
    variables = {
        "ASCEND_KERNELS": ascend_programs(args),
        "CUDA_KERNELS": cuda_programs(args),
        "TILELANG_INCLUDE": [env.TILELANG_TEMPLATE_PATH],
        "CUTLASS_INCLUDE": [env.CUTLASS_INCLUDE_DIR],
        "BISHENG_FLAGS": get_bisheng_compile_options(),
        "MODEL_INCLUDES": model.INCLUDES,
        "MODEL_SOURCES": model.MACHINE_SOURCES,
        "MODEL_MACHINE_FLAGS": model.MACHINE_FLAGS,
        "MODEL_KERNEL_FLAGS": model.KERNEL_FLAGS,
    }
    lines = [f"set({name} [[{';'.join(map(str, items))}]])\n" for name, items in variables.items()]
    write(args.out / "kernels.cmake", "".join(lines))


def emit_ascend(args: argparse.Namespace) -> None:
    for name, program in ascend_programs(args).items():
        ascendc = lower(program, "ascend").source
        write(args.out / "ascendc" / f"{name}.asc", ascendc)
        write(args.out / "model" / f"{name}.cpp", translate(ascendc).source)
        write(args.out / "pto" / f"{name}.py", lower(program, "pto").source)


def emit_cuda(args: argparse.Namespace) -> None:
    for name, program in cuda_programs(args).items():
        write(args.out / "cuda" / f"{name}.cu", _cuda.source(program, args.cuda_arch))


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def main() -> None:
    actions = {"describe": describe, "ascend": emit_ascend, "cuda": emit_cuda}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=actions)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--heads", type=int, choices=HEAD_COUNTS, required=True)
    parser.add_argument("--dim", type=int, choices=HEAD_DIMS, required=True)
    parser.add_argument("--block-size", type=int, choices=BLOCK_SIZES, required=True)
    parser.add_argument("--cube-cores", type=int, required=True)
    parser.add_argument("--cuda-arch", required=True)
    args = parser.parse_args()
    actions[args.action](args)


if __name__ == "__main__":
    main()
