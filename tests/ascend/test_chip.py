"""Launching on an NPU, against stand-ins for torch_npu and TileLang's compiler."""

from types import SimpleNamespace

import pytest
import tilelang
import torch

from cann_ops_tilelang._ascend import chip

pytestmark = pytest.mark.ascend

DEVICE = SimpleNamespace(type="npu", index=1)


@pytest.fixture
def npu(monkeypatch, tmp_path):
    """A 950 with 28 cube cores, and a log of what happens on it."""
    log = []

    def compile_kernel(program, target, execution_backend):
        log.append(("compile", target))
        return lambda *args: log.append(("launch", args))

    fake = SimpleNamespace(
        log=log,
        get_device_name=lambda device: "Ascend950PR_9579",
        get_device_properties=lambda device: SimpleNamespace(cube_core_num=28),
    )
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "bisheng").touch()
    monkeypatch.setenv("BISHENG_HOME", str(tmp_path))
    monkeypatch.delenv("TILELANG_DEFAULT_TARGET", raising=False)
    monkeypatch.setattr(torch, "npu", fake, raising=False)
    monkeypatch.setattr(tilelang, "compile", compile_kernel)
    return fake


def test_a_kernel_compiles_once(npu):
    device, program = chip._Npu(DEVICE), object()
    assert (device.cube_cores, device.vector_cores) == (28, 56)
    device.build(program)(1)
    device.build(program)(2)
    assert npu.log == [("compile", "ascend"), ("launch", (1,)), ("launch", (2,))]


@pytest.mark.parametrize(("name", "target"), [("auto", "ascend"), ("pto", "pto")])
def test_the_environment_chooses_the_target(npu, monkeypatch, name, target):
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", name)
    chip._Npu(DEVICE).build(object())
    assert ("compile", target) in npu.log


def test_another_target_is_refused(npu, monkeypatch):
    monkeypatch.setenv("TILELANG_DEFAULT_TARGET", "cuda")
    with pytest.raises(ValueError, match="must be auto, ascend or pto on an NPU, got 'cuda'"):
        chip._Npu(DEVICE).build(object())


def test_another_chip_is_refused(npu):
    npu.get_device_name = lambda device: "Ascend910B3"
    with pytest.raises(RuntimeError, match=r"need an Ascend 950, but .* is Ascend910B3"):
        chip._Npu(DEVICE)


def test_a_missing_cann_is_named(npu, monkeypatch):
    monkeypatch.delenv("BISHENG_HOME")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(RuntimeError, match=r"need CANN's compiler, bisheng.*set_env\.sh"):
        chip._Npu(DEVICE).build(object())


def test_cpu_tensors_need_the_model():
    with pytest.raises(RuntimeError, match="need tensors on an npu device of torch_npu, got cpu"):
        chip.chip_of(torch.device("cpu"))


def test_the_op_is_registered_for_the_npu():
    assert torch._C._dispatch_has_kernel_for_dispatch_key(
        "cann_ops_tilelang::hisa_indexer", "PrivateUse1"
    )
