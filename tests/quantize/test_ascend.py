"""What is particular to the quantiser's Ascend back end."""

import pytest

from cann_ops_tilelang.testing import ascend_model
from tests.backends import MODEL_CORES
from tests.quantize.calls import check
from tests.quantize.inputs import wide_range

pytestmark = pytest.mark.ascend


def test_on_ascend_the_rows_may_take_several_launches(monkeypatch):
    monkeypatch.setattr("cann_ops_tilelang.quantize.ascend.launcher._MAX_ROWS", 16)
    with ascend_model(cores=MODEL_CORES) as model:
        check(wide_range(37, 128))
    assert len(model.estimates) == 3
