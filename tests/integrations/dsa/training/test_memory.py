"""What a layer keeps for its backward pass."""

import gc
import weakref

import pytest
import torch

from cann_ops_tilelang.integrations.transformers._dsa.training.step import STEP
from tests.integrations.dsa.training.inputs import both_stages, learner, packed


def kept_bytes(model, tokens):
    storages = {}

    def keep(x):
        storages[x.untyped_storage().data_ptr()] = x.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
        model(**packed((tokens,)))
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize("stage", [None, "sparse", "dense"])
@pytest.mark.usefixtures("tiny_chunks")
def test_at_length_nothing_that_is_kept_grows_with_the_heads(stage):
    def growth(heads, shorter, longer):
        sizes = {"num_attention_heads": heads, "num_key_value_heads": heads}
        model = learner("deepseek_v32", stage, num_hidden_layers=1, **sizes)
        return kept_bytes(model, longer) - kept_bytes(model, shorter)

    assert growth(8, 90, 150) == growth(4, 90, 150)
    assert growth(8, 31, 60) > 1.2 * growth(4, 31, 60)  # Short sequences are not recomputed.


@both_stages
@pytest.mark.parametrize("reentrant", [False, True], ids=["graph", "reentrant"])
def test_a_step_goes_with_its_graph(stage, reentrant):
    """Checkpoints hold it, so if it held them, only a backward pass could free either."""
    model, steps = learner("glm_moe_dsa", stage), []
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[0].register_forward_pre_hook(
        lambda _, __, keywords: steps.append(weakref.ref(keywords[STEP])), with_kwargs=True
    )
    gc.disable()
    try:
        output = model(**packed((20,)))
        assert steps[0]() is not None
        del output
        assert steps[0]() is None
    finally:
        gc.enable()
