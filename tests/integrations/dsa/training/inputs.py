"""Models, batches and gradients for the tests of training."""

import pytest
import torch
from transformers import DataCollatorWithFlattening

from cann_ops_tilelang.integrations.transformers import enable_dsa
from tests.integrations.models import batch, build

both_stages = pytest.mark.parametrize("stage", ["sparse", "dense"])

# GLM gets an indexer for three layers, one for a single layer, and one for the last two.
_GLM = {
    "num_hidden_layers": 6,
    "first_k_dense_replace": 6,
    "indexer_types": ["full", "shared", "shared", "full", "full", "shared"],
}


def stock_model(family, device="cpu", **changes):
    """The stock code, under the picks that make it dense in these tests."""
    settings = (_GLM if family == "glm_moe_dsa" else {}) | changes
    return build(family, device, "eager", **settings).train()


def learner(family, stage, device="cpu", mesh=None, **changes):
    """The same weights. Most queries see more keys than they pick."""
    model = stock_model(family, device, index_topk=64 if device == "cuda" else 8, **changes)
    return enable_dsa(model, train_indexer=stage, context_parallel=mesh)


def documents(*lengths):
    ids, mask = batch(lengths=lengths)
    return [{"input_ids": row[real].tolist()} for row, real in zip(ids, mask.bool(), strict=True)]


def packed(lengths, device="cpu", **options):
    collated = DataCollatorWithFlattening(**options)(documents(*lengths))
    return {name: x.to(device) for name, x in collated.items() if torch.is_tensor(x)}


def padded(lengths, device="cpu"):
    """On the left. No token predicts a document's first."""
    ids, mask = batch(device, lengths)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "labels": labels}


def gradients_of(model):
    """Which it then forgets."""
    found = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    model.zero_grad()
    return {name: x.full_tensor() if hasattr(x, "full_tensor") else x for name, x in found.items()}


def loss_and_gradients(model, inputs):
    output = model(**inputs)
    output.loss.backward()
    return output.loss.detach(), gradients_of(model)


def of_indexers(gradients, wanted=True):
    return {name: x for name, x in gradients.items() if (".indexer." in name) == wanted}


def assert_close(got, expected, tolerance=2e-4):
    """Each gradient by its own norm, as those of the indexers are much the smaller."""
    assert expected
    assert got.keys() == expected.keys()
    for name, right in expected.items():
        assert (got[name] - right).float().norm() <= tolerance * right.float().norm(), name
