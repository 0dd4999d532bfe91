"""Write kernels' source for CMakeLists.txt, or tell it what there is to build."""

import argparse
from pathlib import Path

from tilelang import env
from tilelang.contrib.bisheng import get_bisheng_compile_options

from cann_ops_tilelang._ascend.lowering import lower
from cann_ops_tilelang._cuda import compiler
from cann_ops_tilelang._jit import programs as jit_programs
from cann_ops_tilelang.attention.hisa.contract import BLOCK_SIZES
from cann_ops_tilelang.attention.hisa.widening import KERNEL_DIMS, KERNEL_HEADS
from cann_ops_tilelang.cli._files import save_text
from cann_ops_tilelang.testing._model import build as model
from cann_ops_tilelang.testing._model.translate import translate


def programs(backend: str, args: argparse.Namespace) -> jit_programs.Programs:
    target = args.cuda_arch if backend == "cuda" else args.cube_cores
    settings = {"heads": args.heads, "dim": args.dim, "block_size": args.block_size}
    return jit_programs.every(backend, target, **settings)


def describe(args: argparse.Namespace) -> None:
    variables = {
        "ASCEND_KERNELS": programs("ascend", args),
        "CUDA_KERNELS": programs("cuda", args),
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
    for name, trace in programs("ascend", args).items():
        program = trace()
        ascendc = lower(program, "ascend").source
        write(args.out / "ascendc" / f"{name}.asc", ascendc)
        write(args.out / "model" / f"{name}.cpp", translate(ascendc).source)
        write(args.out / "pto" / f"{name}.py", lower(program, "pto").source)


def emit_cuda(args: argparse.Namespace) -> None:
    for name, trace in programs("cuda", args).items():
        write(args.out / "cuda" / f"{name}.cu", compiler.source(trace(), args.cuda_arch))


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_text(path, text)


def main() -> None:
    actions = {"describe": describe, "ascend": emit_ascend, "cuda": emit_cuda}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=actions)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--heads", type=int, choices=KERNEL_HEADS, required=True)
    parser.add_argument("--dim", type=int, choices=KERNEL_DIMS, required=True)
    parser.add_argument("--block-size", type=int, choices=BLOCK_SIZES, required=True)
    parser.add_argument("--cube-cores", type=int, required=True)
    parser.add_argument("--cuda-arch", required=True)
    args = parser.parse_args()
    actions[args.action](args)


if __name__ == "__main__":
    main()
