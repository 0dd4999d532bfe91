"""The layer's backward pass, in each of the ways in which PyTorch can run it."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.attention.nsa.every_function import assert_close
from tests.attention.nsa.inputs import (
    offsets,
)
from tests.attention.nsa.layer import make_layer, tokens


def _retained(run, x):
    loss = run(x)
    torch.autograd.grad(loss, x, retain_graph=True)
    loss.backward()


def _with_compiled_autograd(run, x):
    loss = run(x)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()


_BACKWARDS = {
    "retained": _retained,
    "checkpointed": lambda run, x: checkpoint(run, x, use_reentrant=False).backward(),
    "reentrant": lambda run, x: checkpoint(run, x, use_reentrant=True).backward(),
    "compiled autograd": _with_compiled_autograd,
}


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    "way",
    [
        pytest.param(way, marks=pytest.mark.compiled) if "compiled" in way else way
        for way in _BACKWARDS
    ],
)
def test_every_way_to_run_the_backward_pass(device, way):
    """It lets go of its saved tensors half way through, unless they are needed again."""
    layer, cu_seqlens = make_layer(device), offsets([70, 60], device)

    def run(x):
        return layer(x, cu_seqlens).float().square().mean() * 256

    leaves = [tokens(130, layer).requires_grad_(), *layer.parameters()]
    expected = torch.autograd.grad(run(leaves[0]), leaves)
    _BACKWARDS[way](run, leaves[0])
    assert_close([leaf.grad for leaf in leaves], expected)
