"""`enable_xattention` under `torch.compile`."""

import pytest
import torch

from tests.integrations.models import assert_matches, batch, logits
from tests.integrations.xattention.inputs import pair

pytestmark = pytest.mark.compiled


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_decoding_step_and_an_unpadded_prefill_whole(device, family):
    (ours, stock), (ids, mask) = pair(family, device), batch(device, (300, 200))
    eager = ours.forward
    compiled = torch.compile(eager, backend="eager", fullgraph=True)
    assert torch.equal(compiled(ids[:1]).logits, eager(ids[:1]).logits)
    ours.forward = lambda ids, **others: (compiled if ids.shape[1] == 1 else eager)(ids, **others)
    assert_matches(lambda model: logits(model, ids, mask, [298, 1, 1], static=True), ours, stock)
