"""What is particular to `indexer_loss` on Ascend. The contract's tests run there at level 2."""

import pytest
import torch

from cann_ops_tilelang.attention.indexer_loss.scaling.ascend import launcher as scaling
from cann_ops_tilelang.attention.indexer_loss.scaling.op import scale_gradients
from cann_ops_tilelang.attention.indexer_loss.sparse.ascend import launcher
from cann_ops_tilelang.testing import ascend_model
from tests.attention.indexer_loss.sparse.inputs import draw
from tests.attention.mla.inputs import Random, same_bits
from tests.backends import MODEL_CORES, MODEL_SEEDS

pytestmark = pytest.mark.ascend


@pytest.fixture(params=MODEL_SEEDS)
def model(request):
    with ascend_model(request.param, cores=MODEL_CORES) as model:
        yield model


def test_a_stream_of_lists_of_every_kind_gives_the_same_bits_in_chunks(model, monkeypatch):
    """Each core meets empty, short and long lists in many orders, and reuses every stage."""
    lengths = torch.tensor([0, 0, 1, 300, 128, 0, 129, 5, 0, 520, 0, 64, 7, 0, 0, 0, 0, 130])
    case = draw("cpu", len(lengths), 520, 47, offsets=torch.arange(len(lengths)))
    case.indices[torch.arange(520) >= lengths[:, None]] = -1
    case.row_weights[6] = 0
    loss, whole = case.check()
    monkeypatch.setattr(launcher, "_MAX_QUERIES", 7)
    again, in_chunks = case.check()
    assert same_bits(again, loss)
    assert all(same_bits(in_chunks[name], whole[name]) for name in ("q", "weights"))
    assert [each.kernel for each in model.estimates].count("loss_gradients") == 1 + 3


def test_the_keys_gradient_refuses_to_be_deterministic(model):
    case = draw("cpu", 3, 70)
    torch.use_deterministic_algorithms(True)
    try:
        case.check(names=("q", "weights"))
        with pytest.raises(RuntimeError, match="keys on Ascend does not have a deterministic"):
            case.check()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.slow_on_model
def test_scaling_rounds_once_and_keeps_what_is_not_finite(model, monkeypatch):
    gradient, factor = Random("cpu").normal(100_003, dtype=torch.float32), torch.tensor(-7 / 3)
    gradient[:3] = torch.tensor([torch.nan, torch.inf, 3e38])
    monkeypatch.setattr(scaling, "_MAX_ELEMENTS", 90_112)
    given, dtypes = (gradient.bfloat16(), gradient, gradient), (torch.bfloat16, torch.float32)
    q, k, weights = (each.float() * factor for each in given)
    expected, got = (q.bfloat16(), k.bfloat16(), weights), scale_gradients(factor, *given, *dtypes)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
