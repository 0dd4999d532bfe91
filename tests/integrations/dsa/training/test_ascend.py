"""A step of the sparse stage on Ascend's kernels."""

import pytest
import torch

from cann_ops_tilelang.integrations.transformers import enable_dsa
from cann_ops_tilelang.testing import ascend_model
from tests.backends import MODEL_CORES, MODEL_SEEDS
from tests.integrations.dsa.training.inputs import (
    assert_close,
    loss_and_gradients,
    of_indexers,
    packed,
    stock_model,
)
from tests.integrations.models import REAL_DSA

pytestmark = [pytest.mark.ascend, pytest.mark.slow_on_model]

# Only the first layer has an indexer. A later one's picks could differ with the rounding before it.
LAYERS = {
    "deepseek_v32": {"num_hidden_layers": 1},
    "glm_moe_dsa": {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]},
}


@pytest.mark.parametrize("seed", MODEL_SEEDS)
@pytest.mark.parametrize("family", LAYERS)
def test_a_training_step_has_the_gradients_of_the_cpu(family, seed):
    settings = REAL_DSA | LAYERS[family] | {"index_topk": 16}
    model = enable_dsa(stock_model(family, **settings).bfloat16(), train_indexer="sparse")
    inputs = packed((40, 1, 23))
    expected_loss, expected = loss_and_gradients(model, inputs)
    with ascend_model(seed, cores=MODEL_CORES) as chip:
        loss, gradients = loss_and_gradients(model, inputs)

    launched = {each.kernel for each in chip.estimates}
    assert launched >= {"mla_attend", "mla_gradients", "mla_mass", "loss_gradients"}
    torch.testing.assert_close(loss, expected_loss, rtol=2**-8, atol=0)
    assert all(gradient.any() for gradient in of_indexers(gradients).values())
    # Every activation is rounded to BF16, which is 2^-9 at a time.
    assert_close(gradients, expected, tolerance=2**-6)
