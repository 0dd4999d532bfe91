"""The quantiser under torch.compile, opcheck and a captured graph."""

import pytest
import torch

from cann_ops_tilelang import quantize_fp8
from tests.backends import compiler_for
from tests.levels import up_to_level
from tests.quantize.calls import assert_quantized
from tests.quantize.inputs import wide_range

pytestmark = pytest.mark.compiled


@pytest.mark.slow_on_model
@pytest.mark.parametrize("rows", up_to_level([5], [], [0]))
def test_hisa_compile_opcheck(backend, rows, opcheck):
    opcheck(
        torch.ops.cann_ops_tilelang.quantize_fp8, wide_range(rows, 3, 128).to(backend.device), True
    )


@pytest.mark.slow_on_model
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [False, True])
def test_hisa_compile_fullgraph(backend, dynamic):
    compiled = torch.compile(
        quantize_fp8, backend=compiler_for(backend.device), fullgraph=True, dynamic=dynamic
    )
    with torch._dynamo.config.patch(error_on_recompile=True):
        for seed, rows in enumerate([9, 21] if dynamic else [9, 9]):
            x = wide_range(rows, 128, seed=seed).to(backend.device)
            assert_quantized(compiled(x, power_of_two=True), x, True)


@pytest.mark.cuda
def test_hisa_compile_graph_replays_changed_values(device):
    x = wide_range(300, 128).to(device)
    quantize_fp8(x[:1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = quantize_fp8(x)
    x.copy_(wide_range(300, 128, seed=1))
    graph.replay()
    assert_quantized(result, x)
