import functools
import os

import hypothesis
import pytest
import torch

from tests.backends import Backend, backends, devices, fp64, has_npu
from tests.levels import level

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    # The `backend` fixture holds no state that one example could leave for the next.
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture],
)
hypothesis.settings.load_profile("seeded")

# With `-n`, workers that each took every core would slow one another down.
_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
torch.set_num_threads(max(torch.get_num_threads() // _WORKERS, 1))


def pytest_addoption(parser):
    group = parser.getgroup("cann_ops_tilelang benchmarks")
    group.addoption("--run-benchmark", action="store_true", help="run the tests marked benchmark")
    group.addoption(
        "--benchmark-regression-threshold",
        type=float,
        default=0.05,
        help="the share by which time or memory may grow (default: 0.05)",
    )
    group.addoption(
        "--benchmark-min-delta-us",
        type=float,
        default=0.8,
        help="time must also grow by more than this to regress (default: 0.8)",
    )
    group.addoption(
        "--benchmark-update-baselines",
        action="store_true",
        help="record what is measured as this device model's baselines",
    )


def pytest_report_header():
    return f"test level: {level()}"


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", backends(), indirect=True)


def pytest_collection_modifyitems(config, items):
    """Leave out what is not meant to run, so that a skip always means missing kit."""
    unwanted = [item for item in items if not _applies(item)]
    config.hook.pytest_deselected(items=unwanted)
    items[:] = sorted(filter(_applies, items), key=_may_fault)
    for item in items:
        if item.get_closest_marker("npu") and not has_npu():
            item.add_marker(pytest.mark.skip("needs an Ascend 950 with CANN and torch_npu"))


def _backend_of(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    backend = params.get("backend") or params.get("device")
    return backend if isinstance(backend, Backend) else None


def _may_fault(item):
    """The vendor warns that NaN in the cube may fault, which would fail every later test."""
    backend = _backend_of(item)
    return bool(backend and backend.device == "npu" and item.get_closest_marker("nan_in_cube"))


def _applies(item):
    if item.get_closest_marker("benchmark"):
        return item.config.getoption("--run-benchmark")
    if not (backend := _backend_of(item)):
        return level() == 2 or not item.get_closest_marker("slow_on_model")
    if item.get_closest_marker("inductor") and backend.device == "npu":
        return False
    if item.get_closest_marker("no_ascend") and (backend.modelled or backend.device == "npu"):
        return False
    if item.get_closest_marker("slow_on_model") and backend.modelled and level() < 2:
        return False
    if item.get_closest_marker("large") and not backend.large:
        return False
    return backend.device == "cuda" or not item.get_closest_marker("cuda")


@pytest.fixture
def backend(request):
    with request.param.context():
        yield request.param
    # Test processes share the GPU.
    torch.cuda.empty_cache()


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def no_stored_graphs(fresh_compiler):
    """PyTorch's disk caches don't tell apart the buffers that two arguments are views of."""
    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@pytest.fixture
def opcheck(monkeypatch):
    """For ops on FP8. PyTorch looks for modified inputs with `allclose`, which can't take it."""
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **kw: allclose(fp64(a), fp64(b), **kw))

    def check(op, *args, **kwargs):
        assert set(torch.library.opcheck(op, args, kwargs).values()) == {"SUCCESS"}

    return check


@pytest.fixture
def run_as(monkeypatch):
    """Makes this GPU run the kernels of an older architecture."""
    from cann_ops_tilelang._cuda import compiler, gpu

    def pretend(arch, sms=20):
        code = ["sm_{}{}".format(*torch.cuda.get_device_capability())]
        older = gpu.Gpu(arch, sms)
        monkeypatch.setattr(gpu, "_gpu", lambda *_: older)
        monkeypatch.setattr(
            compiler, "target_of", lambda arch: {"kind": "cuda", "arch": arch, "code": code}
        )

    return pretend


@pytest.fixture
def forbid_loading(monkeypatch):
    """Forgets the GPU's kernels. Once the result is called, to need any new one is an error."""
    from cann_ops_tilelang._cuda import gpu

    monkeypatch.setattr(gpu, "_gpu", functools.cache(gpu._gpu.__wrapped__))
    return lambda: monkeypatch.delattr(gpu, "index")


@pytest.fixture(params=devices())
def device(request):
    """For the ops that have no Ascend kernels."""
    yield request.param.device
    # Test processes share the GPU.
    torch.cuda.empty_cache()
