"""How kernels get from the disk to a GPU. The small ones here are compiled, and never launched."""

import os
import shutil
from functools import partial

import pytest
import tilelang
import tilelang.language as T
from tilelang.contrib import nvcc

from cann_ops_tilelang._cuda import HOPPER, compiler, gpu
from cann_ops_tilelang._jit import index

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
