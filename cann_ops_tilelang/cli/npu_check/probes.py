"""What a step's process runs. It prints each finding at once, as the next may be its end."""

import importlib
import platform
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import compress_kv, hisa_indexer, mhc_post, mhc_pre, quantize_fp8, sparse_mla
from cann_ops_tilelang._ascend.chip import NEEDED_CANN, chip_of, explain_old_cann, require_bisheng
from cann_ops_tilelang._errors import UserError
from cann_ops_tilelang._jit.programs import every, require_tilelang
from cann_ops_tilelang.attention.hisa.recall import hisa_recall
from cann_ops_tilelang.bench import cases, timing
from cann_ops_tilelang.bench.workload import Call
from cann_ops_tilelang.traffic import ASCEND_950PR

_DRIVER = "/usr/local/Ascend/driver"
_OLD_CANN = re.compile(r"([0-8]\.|9\.[01]\b|9\.2\.0.?beta.?1\b)")

# These tell a different function from different rounding, and no more.
_FEWEST_SHARED_PICKS, _LARGEST_DIFFERENCE = 0.9, 0.02


def installation() -> int:
    checks: dict[str, Callable[[], str]] = {
        "system": lambda: f"{platform.system()} {platform.machine()}, {_libc()}",
        "python": platform.python_version,
        "torch": _torch,
        "torch_npu": _torch_npu,
        "tilelang": require_tilelang,
        "CANN": _cann,
        "driver": lambda: _toolchain().get_cann_version(_DRIVER) or "unknown",
        "bisheng": _bisheng,
    }
    status = 0
    for name, check in checks.items():
        try:
            print(f"{name}: {check()}")
        except Exception as error:  # a broken installation can raise nearly anything
            print(f"{name}: PROBLEM: {error}")
            status = 1
    return status


def _libc() -> str:
    return " ".join(platform.libc_ver())


def _toolchain() -> Any:
    require_tilelang()
    return importlib.import_module("tilelang.contrib.bisheng")


def _torch() -> str:
    if torch.version.cuda or torch.version.hip:
        raise UserError(
            f"{torch.__version__} is built for a GPU, which torch_npu refuses: install the CPU "
            "build, with --index-url https://download.pytorch.org/whl/cpu"
        )
    return torch.__version__


def _torch_npu() -> str:
    version = importlib.import_module("torch_npu").__version__
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise UserError(f"{version} is not for PyTorch {torch.__version__}")
    return version


def _cann() -> str:
    if not (home := _toolchain().get_cann_home()):
        raise UserError(
            f"ASCEND_HOME_PATH is not set: install {NEEDED_CANN}, and source set_env.sh"
        )
    version = _toolchain().get_cann_version(home)
    if _OLD_CANN.match(version):
        raise UserError(f"{version} is too old: the kernels need {NEEDED_CANN}")
    return version or "unknown"


def _bisheng() -> str:
    require_bisheng()
    return _toolchain().get_bisheng_version()


def chip() -> int:
    if not (hasattr(torch, "npu") and torch.npu.is_available()):
        print("PyTorch sees no NPU")
        return 1
    device = torch.device("npu", torch.npu.current_device())
    found = torch.npu.get_device_properties(device)
    print(
        f"{torch.npu.get_device_name(device)}: {found.cube_core_num} cube and "
        f"{found.vector_core_num} vector cores, {found.total_memory / 2**30:.0f} GiB"
    )
    chip_of(device)
    return int(torch.ones(8, device=device).sum().item() != 8)


def ours(manifest: str, index: str) -> int:
    workload, inputs = _case(manifest, index)
    seconds = _time(workload.call(inputs))
    flops, moved = workload.flops() / seconds, workload.bytes() / seconds
    print(f"{flops / 1e12:,.1f} TFLOP/s, {moved / 1e9:,.0f} GB/s")
    return 0


def peer(manifest: str, index: str) -> int:
    workload, inputs = _case(manifest, index)
    call = workload.npu_peer(inputs)
    _time(call)
    if getattr(workload, "quantized", False):
        print("it reads a BF16 copy of the cache")
    theirs, own = call(), workload.call(inputs)()
    if isinstance(own, tuple):
        print("one result is compared: the queries' gradient, or mHC's x")
        theirs, own = theirs[0], own[0][..., : theirs[0].shape[-1]]  # it leaves out any RoPE part
    theirs, own = theirs.cpu(), own.cpu()
    if not own.is_floating_point() and workload.block_topk is not None:
        print("picks not compared: it is exact, and on random keys HISA is not")
        return 0
    if not own.is_floating_point() and workload.candidate_topk is not None:
        print(f"it is exact, and our candidates find {hisa_recall(own, theirs):.2%} of its picks")
        return 0
    return _compare(own, theirs)


def compile_every_kernel() -> int:
    """To AscendC and on through bisheng, which takes neither a chip nor a driver."""
    from cann_ops_tilelang._ascend.lowering import lower

    require_bisheng()
    status = 0
    for name, trace in every("ascend", ASCEND_950PR.cube_cores).items():
        source = lower(trace()).source
        try:
            _toolchain().compile_ascend(source, "aibin")
            print(f"{name}: compiled")
        except RuntimeError as error:
            errors = re.findall(r"error: .*", str(error)) or str(error).splitlines()
            advice = explain_old_cann(str(error))
            print(f"{name}: PROBLEM:", *filter(None, [advice]), *errors[:2], sep="\n    ")
            status = 1
    return status


def small_cases() -> int:
    """Five ops against the CPU, at sizes that a simulator can finish."""
    torch.manual_seed(0)
    q, q_scale = quantize_fp8(torch.randn(2, 16, 64))
    k, k_scale = quantize_fp8(torch.randn(512, 64))
    starts, ends = torch.tensor([[0, 0], [500, 512]], dtype=torch.int32)
    x, streams = torch.randn(2, 256).bfloat16(), torch.randn(2, 4, 256).bfloat16()
    queries, keys = torch.randn(2, 16, 576).bfloat16(), torch.randn(256, 576).bfloat16()
    calls: dict[str, tuple[Callable[..., Tensor], tuple[Tensor, ...]]] = {
        "mhc_post": (mhc_post, (x, streams, torch.rand(2, 4), torch.rand(2, 4, 4))),
        "mhc_pre": (
            lambda *inputs: mhc_pre(*inputs)[0],
            (streams, torch.randn(24, 1024) / 32, torch.ones(3), torch.randn(24)),
        ),
        "compress_kv": (
            lambda values, gates, offsets: compress_kv(values, gates, offsets, 4, overlap=True)[0],
            (*torch.randn(2, 21, 256).bfloat16(), torch.tensor([0, 9, 21], dtype=torch.int32)),
        ),
        "hisa_indexer": (
            partial(hisa_indexer, k_block_size=64, block_topk=4, topk_tokens=64),
            (q, k, k_scale, q_scale, starts, ends),
        ),
        "hisa_indexer with candidate_topk": (
            partial(hisa_indexer, block_topk=None, topk_tokens=64, candidate_topk=100),
            (q, k, k_scale, q_scale, starts, ends),
        ),
        "sparse_mla": (
            partial(sparse_mla, softmax_scale=0.07),
            (queries, keys, torch.randperm(256, dtype=torch.int32).view(2, 128)),
        ),
    }
    status = 0
    for name, (op, inputs) in calls.items():
        print(f"{name}, against the CPU:")
        status |= _compare(op(*(each.to("npu") for each in inputs)).cpu(), op(*inputs))
    return status


def _compare(own: Tensor, theirs: Tensor) -> int:
    """An attention's or a mix's results, or else the indexer's picks."""
    if own.is_floating_point():
        difference = float((own.float() - theirs).norm() / theirs.float().norm())
        print(f"our result differs by {difference:.2%} of its norm")
        return int(not difference <= _LARGEST_DIFFERENCE)
    shared = min(hisa_recall(own, theirs), hisa_recall(theirs, own))
    print(f"{shared:.2%} of the picks are the same")
    return int(shared < _FEWEST_SHARED_PICKS)


def _case(manifest: str, index: str) -> tuple[Any, Any]:
    workload = cases.load(Path(manifest))[int(index)].workload
    return workload, workload.inputs(torch.device("npu"))


def _time(call: Call) -> float:
    """The median, in seconds."""
    took = timing.elapsed(call, torch.device("npu"))
    print(f"{took.median:,.1f} µs (p10 {took.p10:,.1f}, p90 {took.p90:,.1f}, {took.runs} runs)")
    return took.median / 1e6


if __name__ == "__main__":
    _PROBES: dict[str, Callable[..., int]] = {
        probe.__name__: probe
        for probe in (installation, chip, ours, peer, compile_every_kernel, small_cases)
    }
    sys.exit(_PROBES[sys.argv[1]](*sys.argv[2:]))
