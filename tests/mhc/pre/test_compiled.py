"""`mhc_pre` and `mhc_post_pre` under `torch.compile`, export and graph capture."""

import pytest
import torch

from cann_ops_tilelang import mhc_post_pre, mhc_pre
from tests.levels import up_to_level
from tests.mhc.pre import oracle
from tests.mhc.pre.checks import assert_identical, both_ops, op_for, run
from tests.mhc.pre.inputs import VARIANTS, make

pytestmark = pytest.mark.compiled

OPS = torch.ops.cann_ops_tilelang
OF_PRE = ("residual", "weight", "scale", "bias", "norm_weight", "pre")
SETTINGS = 20, 1e-6, 1e-6, 2.0, 0.0

some_variants = pytest.mark.parametrize(
    ("variant", "fused"),
    up_to_level([("v4.1", True)], [("head", False)], [("v4", False), ("hy_v4", True)]),
)


@some_variants
def test_opcheck(device, variant, fused):
    tensors, _ = make([2, 3], 4, 136, device, fused=fused, **VARIANTS[variant])
    for tensor in filter(torch.is_tensor, tensors.values()):
        tensor.requires_grad_()
    op = OPS.mhc_post_pre if fused else OPS.mhc_pre
    names = ("x", "residual", "post", "comb", *OF_PRE[1:]) if fused else OF_PRE
    torch.library.opcheck(op.default, (*map(tensors.get, names), *SETTINGS))


def test_opcheck_of_the_backward_pass(device):
    tensors, grads = make([2, 3], 4, 136, device)
    inputs = [*map(tensors.get, OF_PRE)]
    *_, new_pre, stats = OPS.mhc_pre(*inputs, *SETTINGS)
    arguments = *inputs, new_pre, stats, None, *grads, [True] * 5 + [False], *SETTINGS[:4]
    torch.library.opcheck(OPS._mhc_pre_backward.default, arguments)


@some_variants
@pytest.mark.parametrize("compiler", up_to_level(["aot_eager"], [], ["inductor"]))
def test_one_compiled_graph_serves_every_length(device, fresh_compiler, compiler, variant, fused):
    op = mhc_post_pre if fused else mhc_pre
    compiled = torch.compile(op, backend=compiler, fullgraph=True, dynamic=True)
    for tokens, stance in (5, "default"), (11, "fail_on_recompile"):
        tensors, grads = make([2, tokens], 4, 136, device, fused=fused, **VARIANTS[variant])
        # Gradients of a real size, at which the compiled divisions of others overflowed.
        grads = [None if grad is None else grad * 1e4 for grad in grads]
        with torch.compiler.set_stance(stance):
            got = oracle.results(compiled, tensors, grads)
        assert_identical(got, run(tensors, grads))
        oracle.check(got, tensors, grads)


@both_ops
def test_export_keeps_the_tokens_dynamic(device, fused):
    tensors, _ = make([5], 4, 136, device, fused=fused)
    longer, _ = make([9], 4, 136, device, fused=fused)

    class Mixer(torch.nn.Module):
        def forward(self, tensors):
            return op_for(tensors)(**tensors)

    dynamic = {0: torch.export.Dim.DYNAMIC}
    shapes = {name: dynamic if len(each) == 5 else None for name, each in tensors.items()}
    program = torch.export.export(Mixer(), (tensors,), dynamic_shapes=[shapes])
    assert_identical(program.module()(longer), Mixer()(longer))


@pytest.mark.cuda
def test_a_graph_replays_a_chain_of_both_passes(device):
    """Capture fails on any wait for the host, or any launch on another stream."""

    def chain(residual, **parameters):
        x, post, comb, pre = mhc_pre(residual, **parameters)
        for _ in range(2):
            residual, x, post, comb, pre = mhc_post_pre(x, residual, post, comb, **parameters)
        return x, post, comb, pre

    tensors, grads = make([64], 4, 4096, device)
    oracle.results(chain, tensors, grads)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = oracle.results(chain, tensors, grads)
    for name, fresh in make([64], 4, 4096, seed=1)[0].items():
        tensors[name].copy_(fresh)
    graph.replay()
    assert_identical(results, oracle.results(chain, tensors, grads))
