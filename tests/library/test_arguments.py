"""The argument checks that ops share."""

import pytest
import torch

from cann_ops_tilelang._torch.arguments import remembered


def test_a_remembered_check_sees_every_new_shape_dtype_device_and_setting():
    seen = []

    @remembered
    def check(x, setting):
        seen.append(setting)
        if setting < 0:
            raise ValueError("refused")

    x = torch.ones(2)
    for tensor, setting in [
        (x, 0),
        (x + 1, 0),
        (x, 1),
        (x[:1], 0),
        (x.int(), 0),
        (x.to("meta"), 0),
    ]:
        check(tensor, setting)
    assert seen == [0, 1, 0, 0, 0]
    for _ in range(2):
        with pytest.raises(ValueError, match="refused"):
            check(x, -1)
