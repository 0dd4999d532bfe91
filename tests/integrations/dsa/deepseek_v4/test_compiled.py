"""DeepSeek-V4 under `torch.compile`, and without a wait for the device."""

import pytest
import torch

from tests.integrations.dsa.deepseek_v4.inputs import lengths_on, pair
from tests.integrations.dsa.training.inputs import padded
from tests.integrations.models import assert_matches, batch, logits


@pytest.mark.compiled
@pytest.mark.usefixtures("fresh_compiler")
def test_prefill_and_decoding_whole(device):
    ours, stock = pair(device, experts_implementation="batched_mm")
    ours.forward = torch.compile(ours.forward, backend="aot_eager", fullgraph=True)
    inputs = batch(device, (40, 33))
    assert_matches(lambda model: logits(model, *inputs, [39, 1], static=True), ours, stock)


@pytest.mark.cuda
def test_it_never_waits_for_the_gpu(device):
    (model, _), inputs = pair(device), padded(lengths_on(device), device)
    for layer in model.model.layers:
        layer.mlp.forward = lambda x, **_: x
    model(**inputs).loss.backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = model(**inputs)
        result.loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.logits.isfinite().all()
