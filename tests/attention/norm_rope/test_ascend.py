"""What only the Ascend back end has. The model also runs each test that takes a `backend`."""

import pytest

from cann_ops_tilelang.attention.norm_rope.op import norm_rope
from cann_ops_tilelang.testing import ascend_model
from tests.attention.norm_rope import oracle
from tests.attention.norm_rope.inputs import ODD, OUTPUT, QUERIES, make
from tests.backends import MODEL_CORES
from tests.levels import slow_on_model

pytestmark = pytest.mark.ascend


@pytest.mark.parametrize("shape", [QUERIES, slow_on_model(ODD)])
def test_nan_in_unwritten_memory_reaches_no_result(shape):
    case = make(shape, 9, 21)
    with ascend_model(seed=1, cores=MODEL_CORES):
        oracle.check(oracle.results(norm_rope, case), case)


@pytest.mark.slow_on_model
def test_a_rotation_in_place_moves_only_its_columns():
    case = make(OUTPUT, 5, 16)
    with ascend_model(cores=MODEL_CORES) as model:
        case.call(norm_rope, overwrite=True)
    ((read, written),) = [(each.bytes_read, each.bytes_written) for each in model.estimates]
    assert (read, written) == (case.x.nbytes // 8 + 2 * case.cos.nbytes, case.x.nbytes // 8)
