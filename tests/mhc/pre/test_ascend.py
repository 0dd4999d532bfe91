"""What only the Ascend back end has. The model also runs each test that takes a `backend`."""

import re

import pytest
import torch

from cann_ops_tilelang import mhc_pre
from cann_ops_tilelang.testing import AscendModelError, ascend_model
from tests.backends import MODEL_CORES
from tests.levels import up_to_level
from tests.mhc.pre import oracle
from tests.mhc.pre.checks import check, run
from tests.mhc.pre.inputs import BF16, FP16, FP32, make

pytestmark = pytest.mark.ascend

FORWARD = ["mhc_project", "mhc_gates", "mhc_mix"]
BACKWARD = ["mhc_dots", "mhc_gates_backward", "mhc_grad_streams", "mhc_grad_weight"]


def launched(model):
    return [estimate.kernel for estimate in model.estimates]


def test_a_second_chunk_changes_no_tokens_bits_and_adds_to_the_parameters_gradients():
    """Two cores have 8 MiB of L2. Under an odd seed, unwritten memory holds NaN."""
    tensors, grads = make([270], 4, 1100)
    with ascend_model(seed=1, cores=MODEL_CORES) as model:
        whole = run(tensors, grads)
        assert launched(model) == [
            *("mhc_split", *FORWARD * 2),
            *("mhc_split", *BACKWARD * 2, *["mhc_sums"] * 3),
        ]
        part = slice(250, 261)
        got = run(tensors | {"residual": tensors["residual"][part]}, [g[part] for g in grads])
    oracle.check(whole, tensors, grads)
    for name in got.keys() - oracle.SUMS_OVER_TOKENS:
        assert torch.equal(got[name], whole[name][part]), name


@pytest.mark.parametrize(
    ("tokens", "streams", "channels", "dtype"),
    up_to_level(
        [(330, 4, 24, BF16), (5, 4, 8200, BF16)],
        [],
        [(4200, 4, 8, BF16), (300, 8, 300, FP32), (5, 8, 8200, FP32), (300, 3, 700, FP16)],
    ),
    ids=str,
)
def test_many_tiles_of_tokens_and_rows_too_long_for_ub(tokens, streams, channels, dtype):
    with ascend_model(seed=1, cores=MODEL_CORES):
        check(*make([tokens], streams, channels, dtype=dtype))


def test_frozen_inputs_cost_no_gemm():
    tensors, grads = make([5], 4, 136)
    with ascend_model(cores=MODEL_CORES) as model:
        check(tensors, grads, frozen={"residual", "weight", "norm_weight", "scale"})
    assert launched(model) == ["mhc_split", *FORWARD, *BACKWARD[:2], "mhc_sums"]


@pytest.mark.parametrize("dtype", up_to_level([BF16], [], [FP16, FP32]), ids=str)
def test_two_bf16_parts_are_more_exact_than_tf32(dtype):
    tensors, _ = make([9], 4, 600, dtype=dtype, norm=False)
    with ascend_model(cores=MODEL_CORES):
        *_, stats = torch.ops.cann_ops_tilelang.mhc_pre(
            *tensors.values(), None, None, 20, 1e-6, 1e-6, 2.0, 0.0
        )
    streams = tensors["residual"].double().flatten(1)
    exact = oracle.rms_norm(streams, 1e-6) @ tensors["weight"].double().T
    assert (stats[:, :-1] - exact).norm() < oracle.TF32_ROUNDING / 32 * exact.norm()


def test_a_token_that_is_too_wide_for_a_copy_is_refused():
    residual, weight = torch.empty(0, 4, 2**26 + 1), torch.zeros(()).expand(4, 2**28 + 4)
    with ascend_model(), pytest.raises(ValueError, match=r"n \* C must be at most 268435456, got"):
        mhc_pre(residual, weight, torch.ones(1), torch.ones(4))


@pytest.mark.slow_on_model
@pytest.mark.parametrize(
    ("kernel", "pipe"), [("mhc_project", "MTE1"), ("mhc_mix", "MTE3"), ("mhc_grad_streams", "FIX")]
)
def test_the_model_would_notice_a_missing_mutex(kernel, pipe):
    def unlock(source):
        locks = rf".*asc_(un)?lock\(PIPE_{pipe},.*\n"
        return re.sub(locks, "", source) if f"{kernel}_kernel" in source else source

    racing = pytest.raises(AscendModelError, match=f"{kernel}: (race|uninitialised)")
    with ascend_model(cores=MODEL_CORES, edit=unlock), racing:
        run(*make([40], 4, 136))
