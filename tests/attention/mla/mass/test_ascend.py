"""What is particular to `attention_mass` on Ascend. The contract's tests run there at level 2."""

import pytest
import torch

from cann_ops_tilelang.attention.mla.ascend import plan
from cann_ops_tilelang.testing import AscendModelError, ascend_model
from tests.attention.mla.inputs import draw, same_bits
from tests.attention.mla.mass.inputs import check
from tests.attention.mla.test_ascend import without_semaphore
from tests.backends import MODEL_CORES, MODEL_SEEDS

pytestmark = pytest.mark.ascend


@pytest.mark.parametrize("seed", MODEL_SEEDS)
def test_a_stream_of_lists_of_every_kind_gives_the_same_bits_in_chunks(seed, monkeypatch):
    """Each core meets empty, short and long lists in many orders, and reuses every stage."""
    lengths = torch.tensor([0, 0, 1, 300, 64, 0, 65, 5, 0, 270, 0, 128, 7, 0, 0, 0, 0, 130])
    case = draw("cpu", len(lengths), 100, 300, "split-strided").with_q_rope()
    case.indices[torch.arange(300) >= lengths[:, None]] = -1
    with ascend_model(seed, cores=MODEL_CORES) as model:
        whole = check(case)
        monkeypatch.setattr(plan, "max_training_queries", lambda *_: 7)
        assert same_bits(check(case), whole)
    assert [each.kernel for each in model.estimates].count("mla_mass") == 1 + 3


@pytest.mark.slow_on_model
@pytest.mark.parametrize("semaphore", range(3))
def test_each_semaphore_is_needed(semaphore):
    edit = without_semaphore(semaphore, "mla_mass")
    with ascend_model(cores=MODEL_CORES, edit=edit), pytest.raises(AscendModelError):
        check(draw("cpu", 6, 100, 400))
