"""DeepSeek-V4 under `torch.compile`, and without a wait for the device."""

import pytest
import torch

from tests.integrations.dsa.deepseek_v4.inputs import CSA, HCA, SLIDING, lengths_on, pair
from tests.integrations.dsa.training.inputs import padded
from tests.integrations.models import assert_matches, batch, logits
from tests.levels import up_to_level


@pytest.mark.compiled
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("layer_types", "chunks", "static", "compiler"),
    up_to_level(
        [([CSA], [40], True, "eager")],
        [],
        [([CSA, SLIDING, HCA], [37, 1, 1, 1], static, "aot_eager") for static in (False, True)],
    ),
)
def test_prefill_and_decoding_whole(device, layer_types, chunks, static, compiler):
    ours, stock = pair(device, layer_types=layer_types, experts_implementation="batched_mm")
    ours.forward = torch.compile(ours.forward, backend=compiler, fullgraph=True)
    inputs = batch(device, (40, 33))
    assert_matches(lambda model: logits(model, *inputs, chunks, static), ours, stock)


@pytest.mark.cuda
def test_it_never_waits_for_the_gpu(device):
    (model, _), inputs = pair(device), padded(lengths_on(device), device)
    inputs["use_cache"] = False  # A new stock cache copies a number to the device.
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
