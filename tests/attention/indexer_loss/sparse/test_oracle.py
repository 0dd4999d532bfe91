"""The oracle agrees with a case worked out on paper, and notices small errors."""

import math

import pytest
import torch

from tests.attention.indexer_loss.sparse import oracle
from tests.attention.indexer_loss.sparse.inputs import LEAVES, Case, draw


def test_two_keys_and_one_head():
    """The scores are log 3 and 0, so the indexer predicts 3/4 and 1/4 where the target is even."""
    q, k, weights = (
        torch.ones(1, 1, 1),
        torch.tensor([[1.0], [-1.0]]),
        torch.tensor([[math.log(3)]]),
    )
    indices, target = torch.tensor([[0, -1, 1]]).int(), torch.tensor([[5.0, 9.0, 5.0]])
    expected = oracle.expect(Case(q, k, weights, indices, target))
    values = {name: each.value.flatten().tolist() for name, each in expected.items()}
    assert values["loss"] == pytest.approx([math.log(4 / 3) / 2])
    assert values["weights"] == pytest.approx([1 / 4])
    assert values["q"] == pytest.approx([math.log(3) / 4])
    assert values["k"] == pytest.approx([math.log(3) / 4, 0])


@pytest.mark.parametrize("name", ["loss", *LEAVES])
def test_it_notices_a_wrong_factor(name):
    case = draw("cpu", 6, 70)
    loss, grads = case.check()
    if name == "loss":
        loss = loss * 1.0002
    else:
        grads[name] = grads[name] * 1.03
    with pytest.raises(AssertionError, match=f"{name}.* is off"):
        oracle.check(case, loss, grads)
