"""What only the Ascend back end has. The model also runs each test that takes a `backend`."""

import re

import pytest
import torch

from cann_ops_tilelang import mhc_post
from cann_ops_tilelang.testing import AscendModelError, ascend_model
from tests.backends import MODEL_CORES
from tests.levels import up_to_level
from tests.mhc.post import oracle
from tests.mhc.post.inputs import assert_identical, make

pytestmark = pytest.mark.ascend


def test_both_passes_run_on_the_chip_and_move_each_row_once():
    tokens, channels = 70, 7168
    inputs, grad_out = make([tokens], 4, channels)
    with ascend_model() as model:
        got = oracle.results(mhc_post, inputs, grad_out)
    oracle.check(got, inputs, grad_out)
    weights = 4 * 80  # read with each of a token's four tiles
    assert [(e.kernel, e.bytes_read, e.bytes_written) for e in model.estimates] == [
        ("mhc_post", tokens * (10 * channels + weights), tokens * 8 * channels),
        ("mhc_post_backward", tokens * (18 * channels + weights), tokens * (10 * channels + 80)),
    ]


@pytest.mark.parametrize("mixes", [True, False])
@pytest.mark.parametrize("streams", up_to_level([4], [], [1, 2, 3, 5, 6, 7, 8]))
def test_nan_in_unwritten_memory_reaches_no_result(streams, mixes):
    inputs, grad_out = make([7], streams, 4099, mixes=mixes)
    with ascend_model(seed=1, cores=1):
        oracle.check(oracle.results(mhc_post, inputs, grad_out), inputs, grad_out)


@pytest.mark.parametrize("dtype", up_to_level([torch.bfloat16], [torch.float16]), ids=str)
@pytest.mark.parametrize("seed", [0, 1], ids=["not saturating", "saturating"])
def test_results_round_as_ieee_in_either_saturation_mode(seed, dtype):
    info = torch.finfo(dtype)
    overflow = torch.tensor(info.max / (1 - info.eps / 2) * (1 - info.eps / 4))
    below, largest = overflow.nextafter(torch.zeros(())), torch.finfo(torch.float32).max
    sums = torch.tensor([0.3, info.tiny / 3, info.max, below, overflow, largest, torch.inf])
    sums = torch.cat([sums, -sums, torch.tensor([torch.nan, -torch.nan])]).view(4, 4)
    assert sums.to(dtype).isinf().sum() == 6
    x, residual = torch.ones(4, 1, dtype=dtype), torch.zeros(4, 4, 1, dtype=dtype)
    with ascend_model(seed, cores=MODEL_CORES):
        assert_identical([mhc_post(x, residual, sums)], [sums[..., None].to(dtype)])


@pytest.mark.parametrize("pipe", up_to_level(["MTE3"], [], ["MTE2", "V"]))
def test_the_model_would_notice_a_missing_mutex(pipe):
    def unlock(source):
        edited, count = re.subn(rf".*asc_(un)?lock\(PIPE_{pipe},.*\n", "", source)
        assert count > 0
        return edited

    with ascend_model(cores=1, edit=unlock), pytest.raises(AscendModelError, match="race"):
        mhc_post(*make([7], 4, 72)[0])
