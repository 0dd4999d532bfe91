"""What is particular to the quantiser's CUDA back end."""

import pytest
import torch

from cann_ops_tilelang._cuda import ADA
from tests.quantize.calls import check
from tests.quantize.inputs import special, wide_range

pytestmark = pytest.mark.cuda


def test_new_lengths_compile_nothing(device, forbid_loading):
    check(wide_range(0, 128).to(device))
    forbid_loading()
    for shape in [(1,), (77,), (5000, 3)]:
        check(wide_range(*shape, 128).to(device))


def test_the_kernel_for_ada_is_right_on_this_gpu(device, run_as):
    run_as(ADA)
    check(torch.cat([wide_range(999, 128), special(128, torch.bfloat16)]).to(device))
