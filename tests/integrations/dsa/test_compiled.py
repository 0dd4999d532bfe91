"""`enable_dsa` under `torch.compile` and in captured graphs."""

import pytest
import torch

from cann_ops_tilelang.integrations.transformers._dsa.hadamard import hadamard
from tests.integrations.dsa.inputs import PROJECTIONS, adapted, lora, pair
from tests.integrations.models import assert_matches, batch, logits

pytestmark = pytest.mark.compiled


@pytest.mark.cuda
def test_a_rotation_that_was_only_captured_does_not_spoil_the_next(device, monkeypatch):
    x = torch.eye(64, device=device)
    expected = hadamard(x)
    monkeypatch.setattr(f"{hadamard.__module__}._KEPT", {})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = hadamard(x)
    assert torch.equal(hadamard(x), expected)
    graph.replay()
    assert torch.equal(captured, expected)


@pytest.mark.usefixtures("fresh_compiler")
def test_prefill_and_decoding_whole(device):
    (ours, stock), inputs = pair(device=device, num_hidden_layers=1), batch(device, (40, 33))
    ours.forward = torch.compile(ours.forward, backend="aot_eager", fullgraph=True)
    assert_matches(lambda model: logits(model, *inputs, [38, 1, 1], static=True), ours, stock)


@pytest.mark.usefixtures("fresh_compiler")
def test_an_adapted_model_whole():
    ours, stock = adapted(lora(*PROJECTIONS), num_hidden_layers=1)
    ours, stock, (ids, _) = ours.get_base_model(), stock.get_base_model(), batch(lengths=(40,))
    ours.forward = torch.compile(ours.forward, backend="eager", fullgraph=True)
    assert_matches(lambda model: model(ids, use_cache=False).logits, ours, stock)
