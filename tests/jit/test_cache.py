"""How kernels get from the disk to a GPU. The small ones here are compiled, and never launched."""

import os
import shutil
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import tilelang
import tilelang.language as T
import torch
from tilelang.contrib import nvcc

from cann_ops_tilelang._cuda import ADA, HOPPER, compiler, gpu
from cann_ops_tilelang._jit import index, programs

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
TRACED = []


def fill_program(value):
    TRACED.append(value)

    @T.prim_func
    def fill(out: T.Tensor((32,), T.int32)):
        with T.Kernel(1, threads=32):
            out[T.get_thread_binding()] = value

    return fill


def listing(value, arch):
    return {"fill": partial(fill_program, value)}


def start(value=1):
    """Loads as a new process would. Returns the programs that it had to trace."""
    TRACED.clear()
    compiler._COMPILED.clear()
    index._open.cache_clear()
    tilelang.cache._dispatch_map["tvm_ffi"]._memory_cache.clear()
    assert callable(gpu.Gpu(HOPPER, 132).load(listing, value).fill)
    return TRACED


@pytest.fixture(scope="module")
def filled_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILELANG_CACHE_DIR", str(folder))
        patch.setattr(compiler, "_COMPILED", {})
        start()
    return folder


@pytest.fixture
def cache(filled_cache, tmp_path, monkeypatch):
    """A copy of a cache that holds one kernel, before any start has made its index."""
    folder = tmp_path / "cache"
    shutil.copytree(filled_cache, folder, ignore=shutil.ignore_patterns("cann_ops_tilelang"))
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(folder))
    monkeypatch.setattr(compiler, "_COMPILED", {})
    monkeypatch.setattr(index, "IMPORTED_AT", float("inf"))
    return folder


def truncate(paths):
    """Through a new file, since this process may have the old one mapped."""
    assert paths
    for path in paths:
        half = path.read_bytes()[: path.stat().st_size // 2]
        path.unlink()
        path.write_bytes(half)


@needs_nvcc
def test_a_second_start_traces_nothing(cache):
    assert start() == [1]
    assert start() == []


@needs_nvcc
def test_other_settings_or_another_source_are_not_served_from_the_index(cache, monkeypatch):
    start()
    assert start(2) == [2]
    monkeypatch.setattr(index, "source_checksum", lambda: "after an upgrade")
    assert start() == [1]


@needs_nvcc
@pytest.mark.parametrize("change", ["nvcc", "pass option"])
def test_other_tools_compile_again(cache, monkeypatch, change):
    start()
    if change == "nvcc":
        monkeypatch.setattr(nvcc, "get_nvcc_version", lambda: (99, 0, 1))
    else:
        monkeypatch.setenv("TILELANG_LAYOUT_COST_MODEL", "io-aware")
    assert start() == [1]
    assert len(list(cache.rglob("executable.so"))) == 2
    assert start() == []


@needs_nvcc
def test_source_that_changed_under_a_process_is_not_indexed(cache, monkeypatch):
    monkeypatch.setattr(index, "IMPORTED_AT", 0)
    assert start() == [1]
    assert start() == [1]


@needs_nvcc
@pytest.mark.parametrize("pattern", ["*.so", "*.json", "*.*"])
def test_truncated_files_are_compiled_again(cache, pattern):
    start()
    truncate([path for path in cache.rglob(pattern) if path.is_file()])
    assert start() == [1]
    assert start() == []


@needs_nvcc
def test_mending_leaves_whole_entries_alone(cache):
    (binary,) = cache.rglob("*.cubin")
    before = os.stat(binary)
    truncate(list(cache.rglob("*.so")))
    start()
    assert os.stat(binary).st_mtime_ns == before.st_mtime_ns


@needs_nvcc
def test_mending_removes_nothing_but_this_releases_entries(cache):
    (library,) = cache.rglob("*.so")
    others = [
        cache / "project/src/kernels/attention",
        cache / "0.1.0/linux-x86_64/kernels" / library.parent.name,
        library.parent.with_name("notes"),
    ]
    for folder in others:
        folder.mkdir(parents=True)
    truncate([library])
    assert start() == [1]
    assert all(folder.exists() for folder in others)


@needs_nvcc
def test_a_cache_that_is_turned_off_is_not_read(cache, monkeypatch):
    start()
    monkeypatch.setenv("TILELANG_DISABLE_CACHE", "1")
    assert start() == [1]


@pytest.fixture
def gpu_with(monkeypatch):
    def pretend(major, minor, tensor_cores):
        card = SimpleNamespace(major=major, minor=minor, name="Card", multi_processor_count=7)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        return gpu._gpu.__wrapped__(0, tensor_cores)

    return pretend


@pytest.mark.parametrize(
    ("capability", "arch"), [((8, 9), ADA), ((9, 0), HOPPER), ((12, 0), "sm_120a")]
)
def test_the_architecture_follows_the_gpu(gpu_with, capability, arch):
    found = gpu_with(*capability, "FP8")
    assert (found.arch, found.sms) == (arch, 7)


@pytest.mark.parametrize(("major", "minor", "kind"), [(8, 0, "FP8"), (7, 5, "BF16")])
def test_a_gpu_without_the_tensor_cores_is_refused(gpu_with, major, minor, kind):
    with pytest.raises(RuntimeError, match=rf"{kind} tensor cores .* got Card \({major}.{minor}\)"):
        gpu_with(major, minor, kind)


def test_the_release_of_tilelang_that_is_asked_for_is_the_pinned_one():
    pinned = (programs.PACKAGE.parent / "pyproject.toml").read_text()
    assert f'"tilelang=={programs.TILELANG_RELEASE}"' in pinned


OTHER_RELEASE = """
import pytest, torch
from cann_ops_tilelang import quantize_fp8
from cann_ops_tilelang._torch.library import OPS
from cann_ops_tilelang.testing import ascend_model

assert quantize_fp8(torch.full((1, 4), 448.0))[1].item() == 1
mhc = OPS[torch.ops.cann_ops_tilelang.mhc_post.default]
for use in (ascend_model().__enter__, lambda: mhc.cuda_launcher):
    with pytest.raises(RuntimeError, match="need TileLang 0.1.16, got 0.1.12: pip install"):
        use()
"""


def test_another_release_of_tilelang_is_named_and_the_cpu_still_works(tmp_path):
    (tmp_path / "tilelang.py").write_text("__version__ = '0.1.12'")
    (tmp_path / "tilelang-0.1.12.dist-info").mkdir()
    (tmp_path / "tilelang-0.1.12.dist-info/METADATA").write_text("Name: tilelang\nVersion: 0.1.12")
    result = subprocess.run(
        [sys.executable, "-c", OTHER_RELEASE], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
