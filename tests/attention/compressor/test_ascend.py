"""What only the Ascend back end has. The model also runs each test that takes a `backend`."""

import re

import pytest

from cann_ops_tilelang import compress_kv
from cann_ops_tilelang.testing import AscendModelError, ascend_model
from tests.attention.compressor.checks import check, each_shape
from tests.attention.compressor.inputs import CSA, around_groups, make
from tests.backends import MODEL_CORES

pytestmark = pytest.mark.ascend


def test_both_passes_move_each_token_once():
    case = make(CSA, [83, 80])
    with ascend_model(cores=MODEL_CORES) as model:
        check(case)
    moved = {each.kernel.removeprefix("compress_kv"): each for each in model.estimates}
    inputs = case.values.nbytes + case.gates.nbytes
    assert moved[""].bytes_written == case.grad.nbytes
    assert moved[""].bytes_read <= inputs + 4 * case.bias.nbytes
    assert moved["_backward"].bytes_read <= moved[""].bytes_read + case.grad.nbytes
    written = moved["_backward"].bytes_written + moved["_clear_unused"].bytes_written
    assert written == inputs + 4 * case.bias.nbytes  # each vector core has a part of the bias


@each_shape
def test_nan_in_unwritten_memory_reaches_no_result(shape):
    with ascend_model(seed=1, cores=MODEL_CORES):
        check(make(shape, around_groups(shape.ratio)))


@pytest.mark.slow_on_model
@each_shape
def test_a_whole_chip(shape):
    """It has more cores than tiles, and some of them get no entry."""
    with ascend_model():
        check(make(shape, around_groups(shape.ratio)))


@pytest.mark.slow_on_model
@pytest.mark.parametrize("pipe", ["MTE2", "V", "MTE3"])
def test_the_model_would_notice_a_missing_mutex(pipe):
    def unlock(source):
        if "count_entries" in source:
            return source
        return re.sub(rf".*asc_(un)?lock\(PIPE_{pipe},.*\n", "", source)

    with ascend_model(cores=1, edit=unlock), pytest.raises(AscendModelError, match="race"):
        make(CSA, [40]).call(compress_kv)
