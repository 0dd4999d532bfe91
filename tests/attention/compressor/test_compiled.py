"""`compress_kv` under `torch.compile`, export and graph capture."""

import pytest
import torch

from cann_ops_tilelang import compress_kv
from tests.attention.compressor import oracle
from tests.attention.compressor.checks import assert_identical
from tests.attention.compressor.inputs import CSA, ODD, make
from tests.levels import up_to_level

pytestmark = pytest.mark.compiled

OPS = torch.ops.cann_ops_tilelang


@pytest.mark.parametrize("shape", up_to_level([CSA], [], [ODD]))
def test_opcheck(device, shape):
    values, gates, bias, cu_seqlens, ratio, overlap, grad = make(shape, [9, 14], device)
    arguments = values, gates, cu_seqlens, ratio, bias, overlap
    torch.library.opcheck(OPS._compress_kv_backward.default, (grad, *arguments))
    values.requires_grad_()
    torch.library.opcheck(OPS.compress_kv.default, arguments)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("compiler", up_to_level(["aot_eager"], [], ["inductor"]))
def test_one_compiled_graph_serves_every_length(device, compiler):
    compiled = torch.compile(compress_kv, backend=compiler, fullgraph=True, dynamic=True)
    for lengths, stance in ([9, 14], "default"), ([3, 30, 0, 8, 5], "fail_on_recompile"):
        case = make(CSA, lengths, device)
        with torch.compiler.set_stance(stance):
            got = oracle.results(compiled, case)
        assert_identical(got, oracle.results(compress_kv, case))


def test_export_keeps_the_lengths_dynamic(device):
    class Compressor(torch.nn.Module):
        def forward(self, values, gates, bias, cu_seqlens):
            return compress_kv(values, gates, cu_seqlens, 4, bias=bias, overlap=True)

    rows = {0: torch.export.Dim.DYNAMIC}
    example = make(CSA, [9, 14], device)[:4]
    program = torch.export.export(Compressor(), example, dynamic_shapes=[rows, rows, None, rows])
    case = make(CSA, [3, 30, 8], device)
    assert_identical(program.module()(*case[:4]), case.call(compress_kv))


@pytest.mark.cuda
def test_a_graph_replays_both_passes_with_other_offsets(device):
    case = make(CSA, [90, 140, 3], device)
    oracle.results(compress_kv, case)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = oracle.results(compress_kv, case)
    case.cu_seqlens.copy_(torch.tensor([0, 7, 201, -1]))
    graph.replay()
    oracle.check(results, case)
