"""What holds for training only on a GPU."""

import pytest
import torch

from tests.integrations.dsa.training.inputs import learner, padded


@pytest.mark.cuda
def test_the_sparse_stage_never_waits_for_the_gpu(device):
    model, inputs = learner("glm_moe_dsa", "sparse", device), padded((90, 31), device)
    model.model.embed_tokens.requires_grad_(False)  # Its backward pass may wait.
    model(**inputs).loss.backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = model(**inputs).loss
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
