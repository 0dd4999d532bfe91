"""The oracle's target is the attention's, and its check notices a wrong result."""

import pytest
import torch

from tests.attention.indexer_loss.dense import oracle
from tests.attention.indexer_loss.dense.inputs import documents, draw


def test_the_target_is_the_sum_of_the_heads_of_pytorchs_attention():
    case = draw("cpu", documents(12), teacher=(6, 2, 64))
    q, k = (x.double().transpose(0, 1)[None] for x in (case.teacher_q, case.teacher_k))
    one_hot = torch.eye(12, dtype=torch.float64).expand(1, 2, 12, 12)
    probabilities = torch.nn.functional.scaled_dot_product_attention(
        q, k, one_hot, is_causal=True, scale=case.softmax_scale, enable_gqa=True
    )
    torch.testing.assert_close(oracle.as_lists(case).target, probabilities[0].sum(0))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda case: {"lse": None},
        lambda case: {"softmax_scale": case.softmax_scale * 1.01},
        lambda case: {"teacher_k": case.teacher_k.flip(1)},
        lambda case: {"cu_seqlen_ke": case.cu_seqlen_ke.clamp(max=39)},
    ],
    ids=["sinks", "scale", "kv_heads", "one_key"],
)
def test_a_small_mistake_is_noticed(mistake):
    case = draw("cpu", documents(40), teacher=(4, 2, 64)).with_sinks()
    results = case.but(**mistake(case)).with_gradients()
    with pytest.raises(AssertionError, match="tolerances"):
        oracle.check(case, *results)
