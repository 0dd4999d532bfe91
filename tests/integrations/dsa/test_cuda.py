"""What holds for `enable_dsa` only on a GPU."""

import pytest
import torch

from cann_ops_tilelang.integrations.transformers import enable_dsa
from tests.integrations.dsa.inputs import LENGTHS
from tests.integrations.models import batch, build


@pytest.mark.cuda
def test_a_layer_never_waits_for_the_gpu(device):
    model, (ids, mask) = enable_dsa(build("deepseek_v32", device)), batch(device, LENGTHS)
    model(ids, attention_mask=mask)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = model(ids, attention_mask=mask).logits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()
