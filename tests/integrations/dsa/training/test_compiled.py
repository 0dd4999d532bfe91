"""Training under `torch.compile`."""

import pytest

from tests.integrations.dsa.training.inputs import assert_close, learner, loss_and_gradients, packed

pytestmark = [pytest.mark.compiled, pytest.mark.usefixtures("fresh_compiler", "tiny_chunks")]


@pytest.mark.slow_on_model  # so only at level 2: each takes seconds to trace
@pytest.mark.parametrize("stage", [None, "sparse", "dense"])
def test_the_gradients_are_the_eager_ones(stage):
    """Without the loss, even recomputed chunks leave the graph whole."""
    sharing = {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
    model, inputs = learner("glm_moe_dsa", stage, **sharing), packed((50, 20))
    _, expected = loss_and_gradients(model, inputs)
    model.compile(backend="aot_eager", fullgraph=stage is None)
    assert_close(loss_and_gradients(model, inputs | {"use_cache": False})[1], expected)
