"""Each engine has a process of its own, forked from one that has imported vLLM."""

import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch

from tools.time_vllm import LOCAL_ONLY

_ON_CPU = {
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then accepts a Triton that has no driver
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_CI_ENV": "1",  # no warm-up, and no Inductor
    "OMP_NUM_THREADS": "1",
}
_PRELOADED = [
    f"{__package__}.cpu.worker",
    "vllm.entrypoints.llm",
    "vllm.models.deepseek_v32.nvidia.mtp",
]


def pytest_runtest_setup():
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM: see tests/integrations/vllm/run")


@pytest.fixture(scope="package")
def engine_device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="package")
def environment(engine_device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    paths = [str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = LOCAL_ONLY | {
        "VLLM_CACHE_ROOT": str(folder),
        "VLLM_CONFIG_ROOT": str(folder),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # for `collective_rpc` with a function
    }
    if engine_device == "cpu":
        plugin = folder / "cpu_platform-0.dist-info"
        plugin.mkdir()
        (plugin / "METADATA").write_text("Name: cpu-platform\nVersion: 0\n")
        (plugin / "entry_points.txt").write_text(
            f"[vllm.platform_plugins]\ncpu_platform = {__package__}.cpu:platform\n"
        )
        variables |= _ON_CPU
        paths.append(str(folder))
    return os.environ | variables | {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture(scope="package")
def in_engine(engine_device, environment):
    """Calls a function of `engine.py`, by its name, in a new process."""
    # A process that has used a GPU can't fork.
    context = multiprocessing.get_context("forkserver" if engine_device == "cpu" else "spawn")
    context.set_forkserver_preload(_PRELOADED)

    def call(name, *args, variables=None, **kwargs):
        with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, context) as process:
            return process.submit(_call, name, variables or {}, args, kwargs).result()

    return call


def _call(name, variables, args, kwargs):
    os.environ.update(variables)
    return getattr(importlib.import_module(f"{__package__}.engine"), name)(*args, **kwargs)
