"""`mhc_post` under `torch.compile`, export and graph capture."""

import pytest
import torch

from cann_ops_tilelang import mhc_post
from tests.levels import up_to_level
from tests.mhc.post import oracle
from tests.mhc.post.inputs import assert_identical, make

pytestmark = pytest.mark.compiled

OPS = torch.ops.cann_ops_tilelang


@pytest.mark.parametrize("mixes", [True, False])
def test_opcheck(device, mixes):
    inputs, grad_out = make([2, 3], 4, 72, device, mixes)
    x, residual, post, comb = [*inputs, None][:4]
    saved = (x, post, residual, comb) if mixes else (x, post, None, None)
    torch.library.opcheck(OPS._mhc_post_backward.default, (grad_out, *saved))
    for tensor in inputs:
        tensor.requires_grad_()
    torch.library.opcheck(OPS.mhc_post.default, (x, residual, post, comb))


@pytest.mark.parametrize("compiler", up_to_level(["aot_eager"], [], ["inductor"]))
@pytest.mark.parametrize("mixes", [True, False])
def test_one_compiled_graph_serves_every_length(device, mixes, compiler):
    torch.compiler.reset()
    compiled = torch.compile(mhc_post, backend=compiler, fullgraph=True, dynamic=True)
    for tokens, stance in (5, "default"), (11, "fail_on_recompile"):
        inputs, grad_out = make([2, tokens], 4, 72, device, mixes)
        with torch.compiler.set_stance(stance):
            got = oracle.results(compiled, inputs, grad_out)
        assert_identical(got, oracle.results(mhc_post, inputs, grad_out))


def test_export_keeps_the_tokens_dynamic(device):
    class Mixer(torch.nn.Module):
        def forward(self, x, residual, post, comb):
            return mhc_post(x, residual, post, comb)

    shapes = [{0: torch.export.Dim.DYNAMIC}] * 4
    program = torch.export.export(Mixer(), (*make([5], 4, 72, device)[0],), dynamic_shapes=shapes)
    inputs, _ = make([9], 4, 72, device)
    assert torch.equal(program.module()(*inputs), mhc_post(*inputs))


@pytest.mark.cuda
def test_a_graph_replays_a_chain_of_both_passes(device):
    """Capture fails on any wait for the host, or any launch on another stream."""

    def chain(x, residual, post, comb):
        for _ in range(3):
            residual = mhc_post(x, residual, post, comb)
        return residual

    inputs, grad_out = make([64], 4, 4096, device)
    oracle.results(chain, inputs, grad_out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = oracle.results(chain, inputs, grad_out)
    for static, fresh in zip(inputs, make([64], 4, 4096, seed=1)[0], strict=True):
        static.copy_(fresh)
    graph.replay()
    assert_identical(results, oracle.results(chain, inputs, grad_out))
