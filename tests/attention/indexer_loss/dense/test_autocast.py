"""`dense_indexer_loss` under autocast."""

import pytest
import torch

from cann_ops_tilelang import dense_indexer_loss
from tests.attention.indexer_loss.dense import oracle
from tests.attention.indexer_loss.dense.inputs import documents, draw


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_lowers_all_queries_and_keys_to_bf16_and_nothing_else(device, dtype):
    case, names = draw(device, documents(20, 9)).with_sinks(), ("q", "k", "teacher_q", "teacher_k")
    wide = case.but(**{name: getattr(case, name).float() * 1.001 for name in names})
    loss, grads = wide.with_gradients(torch.autocast(device, dtype)(dense_indexer_loss))
    assert {grad.dtype for grad in grads.values()} == {torch.float32}
    oracle.check(case, loss, {name: x.to(getattr(case, name).dtype) for name, x in grads.items()})
