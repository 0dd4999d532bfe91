"""What `define` gives an op."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from cann_ops_tilelang._torch import library
from cann_ops_tilelang._torch.library import define
from cann_ops_tilelang.testing import ascend_model
from tests.library.toy import contract, reference

ACCUMULATE = define(
    contract.toy_accumulate, cpu=reference, cuda=None, private=True, mutates=("total", "count")
)


def test_a_back_end_gets_the_defaults_and_writes_in_place():
    x, total, count = torch.ones(3), torch.zeros(3), torch.zeros(())
    ACCUMULATE(x, total)
    ACCUMULATE(x, total, count, times=2)
    ACCUMULATE(x, total, None, times=1)
    assert (total.tolist(), count.item()) == ([4, 4, 4], 2)


@pytest.mark.compiled
def test_the_schema_and_the_fake_are_the_contract():
    results = torch.library.opcheck(ACCUMULATE, (torch.ones(3), torch.zeros(3)), {"times": 2})
    assert set(results.values()) == {"SUCCESS"}
    for device in ("cpu", "meta"):
        with pytest.raises(ValueError, match="total must have the shape of x"):
            ACCUMULATE(torch.ones(3, device=device), torch.zeros(2, device=device))


@pytest.mark.compiled
def test_a_compiled_graph_keeps_the_mutation():
    def step(x, total):
        ACCUMULATE(x, total)
        return 2 * total

    total = torch.ones(2)
    assert torch.compile(step, fullgraph=True, backend="aot_eager")(torch.ones(2), total)[0] == 4
    assert total.tolist() == [2, 2]


def test_autograd_notices_the_mutation():
    saved = torch.ones(2)
    product = saved * torch.ones(2, requires_grad=True)
    ACCUMULATE(torch.ones(2), saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_the_model_never_falls_back_to_the_reference():
    with ascend_model(), pytest.raises(NotImplementedError, match="has no Ascend kernels"):
        ACCUMULATE(torch.ones(2), torch.ones(2))


@pytest.mark.parametrize(("kind", "kernel"), [("cuda", "on_gpu"), ("npu", "on_npu")])
def test_an_accelerators_back_end_runs_with_its_inputs_device_current(monkeypatch, kind, kernel):
    log = []

    @contextlib.contextmanager
    def make_current(index):
        log.append(("enter", index))
        yield
        log.append(("leave", index))

    stand_in = SimpleNamespace(device=make_current, current_device=lambda: 0)
    launcher = SimpleNamespace(toy_accumulate=lambda *arguments: log.append("launch"))
    monkeypatch.setattr(torch, kind, stand_in, raising=False)
    dispatch = library.Dispatch(
        contract.toy_accumulate, reference, lambda: launcher, lambda: launcher, ()
    )
    on_third = SimpleNamespace(shape=(), get_device=lambda: 2)
    getattr(dispatch, kernel)(on_third, on_third)
    assert log == [("enter", 2), "launch", ("leave", 2)]
