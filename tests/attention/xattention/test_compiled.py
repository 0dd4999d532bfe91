"""XAttention under `torch.compile`, `opcheck` and export, and in a captured graph."""

import io
import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from cann_ops_tilelang import xattention_prefill
from tests.attention.xattention.calls import (
    BAD_ARGUMENTS,
    FUNCTIONS,
    assert_everything,
    bad_call,
    every_function,
    everything,
    good_arguments,
)
from tests.attention.xattention.oracle import states
from tests.levels import level

pytestmark = pytest.mark.compiled


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "cann_ops_tilelang":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@every_function
def test_compile_opcheck(device, name):
    arguments = good_arguments(name, device)
    with Recorder() as recorder:
        FUNCTIONS[name](**arguments)
    assert set(torch.library.opcheck(*recorder.calls[0]).values()) == {"SUCCESS"}


class Prefill(torch.nn.Module):
    def forward(self, q, k, v):
        return xattention_prefill(q, k, v, threshold=0.8, softmax_scale=0.1)


@pytest.mark.usefixtures("fresh_compiler")
def test_compile_fullgraph_once_for_all_lengths(device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(Prefill(), backend=counter, fullgraph=True, dynamic=True)
    for lengths in [(300, 428), (1000, 1500), (513, 513)]:
        inputs = states(device, *lengths)
        assert torch.equal(compiled(*inputs), Prefill()(*inputs))
    assert counter.frame_count == 1


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [False, True])
@every_function
def test_compile_each_function(device, name, dynamic):
    function, arguments = FUNCTIONS[name], good_arguments(name, device)
    if name == "estimate":
        arguments |= {"threshold": [0.1, 0.5, 0.7, 0.9], "norm": 2.0}
    if name == "prefill":
        arguments |= {"threshold": 0.7, "softmax_scale": 0.2}
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(compiled(**arguments), function(**arguments), rtol=0, atol=0)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("message", list(BAD_ARGUMENTS)[:: (6, 6, 1)[level()]])
def test_compile_keeps_error_messages(device, message, dynamic):
    function, arguments = bad_call(message, device)
    compiled = torch.compile(function, backend="eager", fullgraph=True, dynamic=dynamic)
    with pytest.raises(Exception, match=re.escape(message)):
        compiled(**arguments)


def test_compile_export(device):
    length = {2: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(Prefill(), states(device, 300), dynamic_shapes=[length] * 3)
    file = io.BytesIO()
    torch.export.save(exported, file)
    inputs = states(device, 777)
    assert torch.equal(torch.export.load(file).module()(*inputs), Prefill()(*inputs))


@pytest.mark.cuda
@pytest.mark.usefixtures("fresh_compiler")
def test_compile_reduce_overhead_with_new_addresses(device):
    compiled = torch.compile(Prefill(), fullgraph=True, mode="reduce-overhead")
    for inputs in [states(device, 1000, seed=seed) for seed in range(4)]:
        assert torch.equal(compiled(*inputs), Prefill()(*inputs))


@pytest.mark.cuda
def test_compile_graph_replays_changed_values(device):
    def draw(seed):
        return *states(device, 1500, seed=seed), torch.full((4,), 0.9 - seed / 4, device=device)

    static, graph = draw(0), torch.cuda.CUDAGraph()
    everything(*static)
    with torch.cuda.graph(graph):
        results = everything(*static)
    for inputs in map(draw, (1, 2)):
        torch._foreach_copy_(static, inputs)
        graph.replay()
        assert_everything(results, *inputs)
