"""`indexer_loss` under autocast."""

import pytest
import torch

from cann_ops_tilelang import indexer_loss
from tests.attention.indexer_loss.sparse import oracle
from tests.attention.indexer_loss.sparse.inputs import draw

pytestmark = pytest.mark.slow_on_model


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_lowers_queries_and_keys_to_bf16_and_nothing_else(device, dtype):
    case = draw(device, 6, 70)
    wide = case.but(q=case.q.float() * 1.001, k=case.k.float() * 1.001)
    loss, grads = wide.with_gradients(torch.autocast(device, dtype)(indexer_loss))
    assert {grad.dtype for grad in grads.values()} == {torch.float32}
    oracle.check(case, loss, {name: x.to(getattr(case, name).dtype) for name, x in grads.items()})


def test_autocast_takes_the_fp16_weights_that_it_made(device):
    case = draw(device, 6, 70)
    with torch.autocast(device, torch.float16):
        loss = case.but(weights=case.weights.half()).run()
    oracle.check(case.but(weights=case.weights.half().float()), loss)
