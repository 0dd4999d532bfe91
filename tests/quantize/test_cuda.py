"""What is particular to the quantiser's CUDA back end."""

import pytest
import torch

from cann_ops_tilelang._cuda import ADA, AMPERE
from tests.quantize import test_hard_inputs as hard
from tests.quantize.calls import ROUNDINGS, check
from tests.quantize.inputs import special, wide_range

pytestmark = pytest.mark.cuda


def test_new_lengths_compile_nothing(device, forbid_loading):
    check(wide_range(0, 128).to(device))
    forbid_loading()
    for shape in [(1,), (77,), (5000, 3)]:
        check(wide_range(*shape, 128).to(device))


@pytest.mark.parametrize("arch", [ADA, AMPERE], ids=["ada", "ampere"])
def test_the_kernel_for_an_older_gpu_is_right_on_this_one(device, run_as, arch):
    run_as(arch)
    check(torch.cat([wide_range(999, 128), special(128, torch.bfloat16)]).to(device))


@ROUNDINGS
def test_ampere_rounds_in_software_as_the_others_do(backend, run_as, power_of_two):
    run_as(AMPERE)
    hard.test_quotients_at_and_beside_every_tie_round_to_nearest_even(backend, power_of_two)
    hard.test_zero_keeps_its_sign_under_any_scale(backend, power_of_two)
