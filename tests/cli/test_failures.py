"""When the machine fails, a command says why in one line."""

import os
import subprocess
import sys

import pytest
import torch

from cann_ops_tilelang import __version__
from cann_ops_tilelang.bench import timing
from cann_ops_tilelang.cli import demo, main, xattn_check


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def too_large_a_tensor(*args, **kwargs):
    return torch.empty(2**60, dtype=torch.uint8)


NVCC = "#include <cuda.h>\n\nCompilation error:\nnvcc fatal : no host compiler\n\nCommand: nvcc\n"
FAILURES = {
    "a kernel did not compile: nvcc fatal : no host compiler": raising(RuntimeError(NVCC)),
    "No such file or directory: 'bin/nvcc'": lambda *_, **__: subprocess.run("bin/nvcc"),
    "returned non-zero exit status 1": raising(subprocess.CalledProcessError(1, "nvcc")),
    "CUDA error: no kernel image": raising(RuntimeError("CUDA error: no kernel image\nTry this")),
    "libcuda.so.1: cannot open": raising(ImportError("libcuda.so.1: cannot open")),
}
SHORTAGES = {
    "PyTorch on the CPU": too_large_a_tensor,
    "Python": lambda *_, **__: bytearray(2**60),
    "a GPU": raising(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9 GiB.")),
    "a GPU's driver": raising(RuntimeError("CUDA error: out of memory\nTry this")),
}


@pytest.fixture
def layer(tmp_path):
    torch.save(dict.fromkeys("QK", torch.ones(1, 1, 128, 64)), tmp_path / "layer.pt")
    return str(tmp_path / "layer.pt")


@pytest.mark.parametrize("message", FAILURES)
@pytest.mark.parametrize("command", ["demo", "bench", "xattn-check"])
def test_a_broken_toolchain(monkeypatch, capsys, layer, command, message):
    monkeypatch.setattr(demo, "hisa_indexer", FAILURES[message])
    monkeypatch.setattr(timing, "elapsed", FAILURES[message])
    monkeypatch.setattr(xattn_check, "xattn_estimate", FAILURES[message])
    files = [layer, layer] if command == "xattn-check" else []
    assert main([command, "--device", "cpu", *files]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("allocator", SHORTAGES)
def test_the_demo_runs_out_of_memory(monkeypatch, capsys, allocator):
    monkeypatch.setattr(demo, "hisa_indexer", SHORTAGES[allocator])
    assert main(["demo", "--device", "cpu"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "out of memory" in line


@pytest.mark.parametrize("allocator", SHORTAGES)
@pytest.mark.parametrize("step", [(torch, "load"), (xattn_check, "xattn_estimate")])
def test_xattn_check_runs_out_of_memory_and_goes_on(monkeypatch, capsys, layer, step, allocator):
    outcomes = iter([SHORTAGES[allocator], getattr(*step)])
    monkeypatch.setattr(*step, lambda *args, **kwargs: next(outcomes)(*args, **kwargs))
    assert main(["xattn-check", layer, layer]) == 1
    text, errors = capsys.readouterr()
    (line,) = errors.splitlines()
    assert "layer.pt: out of" in line
    assert text.endswith("1 of 2 files pass\n")


def errors_of(command, stdout=subprocess.DEVNULL, **environment):
    result = subprocess.run(
        [sys.executable, "-m", "cann_ops_tilelang", *command.split()],
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | environment,
    )
    assert result.returncode == 1
    return result.stderr.splitlines()


@pytest.mark.ascend
@pytest.mark.parametrize(
    ("compiler", "cause"), [("nope", "nope is missing"), ("false", "false failed: exit status 1")]
)
def test_the_model_has_no_working_compiler(compiler, cause):
    (line,) = errors_of("demo --device ascend-model", CXX=compiler)
    assert line.endswith(f"needs a C++20 compiler, as c++ or in $CXX: {cause}")


def test_standard_output_is_full():
    with open("/dev/full", "w") as full:
        (line,) = errors_of("traffic b1_m2_n3_k4", full, PYTHONUNBUFFERED="")
    assert line.endswith("No space left on device")


def test_the_traceback_can_be_asked_for(monkeypatch, layer):
    monkeypatch.setattr(xattn_check, "xattn_estimate", too_large_a_tensor)
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        main(["--traceback", "xattn-check", layer])


def test_the_version_needs_no_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"cann-ops-tilelang {__version__}\n"
