"""What `mhc_post` computes in both passes, on every back end."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang import mhc_post
from tests.levels import up_to_level
from tests.mhc.post import oracle
from tests.mhc.post.checks import both_forms, check, run
from tests.mhc.post.inputs import assert_identical, make


@both_forms
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_post_and_comb_may_have_16_bits(backend, mixes, dtype):
    (x, residual, *weights), grad_out = make([5], 4, 64, backend.device, mixes)
    check([x, residual, *(each.to(dtype) for each in weights)], grad_out)


def test_an_example_worked_by_hand(backend):
    def tensor(values, dtype=torch.bfloat16):
        return torch.tensor(values, dtype=dtype, device=backend.device)

    x, residual = tensor([1]), tensor([[1], [2], [3], [4]])
    post = tensor([10, 20, 30, 40], torch.float32)
    # Stream 0 goes to streams 1 and 3, stream 1 to stream 0, and stream 3 is doubled.
    comb = tensor([[0, 1, 0, 1], [1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 2]], torch.float32)
    got = run([x, residual, post, comb], tensor([[1], [0], [0], [2]]))
    assert [each.flatten().tolist() for each in got] == [
        [12, 21, 30, 49],
        [90],
        [2, 1, 0, 4],
        [1, 0, 0, 2],
        [1, 0, 0, 2, 2, 0, 0, 4, 3, 0, 0, 6, 4, 0, 0, 8],
    ]


@both_forms
@pytest.mark.parametrize("channels", [1, 7, 8, 63, 65, 1000, 2048, 2049, 4096, 7168, 7171, 20_488])
def test_four_streams_match_fp64(backend, channels, mixes):
    check(*make([backend.rows(37)], 4, channels, backend.device, mixes))


@pytest.mark.parametrize(
    ("streams", "channels", "mixes"),
    up_to_level(
        [(1, 2051, True), (8, 4104, True)],
        [(3, 2056, True)],
        [(2, 2056, True), (5, 2053, True), (6, 2056, True), (7, 2049, True), (8, 2051, False)],
    ),
)
def test_other_numbers_of_streams_match_fp64(backend, streams, channels, mixes):
    check(*make([backend.rows(37)], streams, channels, backend.device, mixes))


BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize(
    ("streams", "channels", "mixes"),
    up_to_level([(4, 4104, True)], [], [(4, 1027, False), (4, 1027, True), (8, 2056, True)]),
)
@pytest.mark.parametrize(
    "dtypes",
    up_to_level([(FP16, FP16), (BF16, FP32)], [(FP32, FP32)], [(FP32, BF16), (BF16, FP16)]),
    ids=str,
)
def test_other_dtypes_match_fp64(backend, dtypes, streams, channels, mixes):
    check(*make([backend.rows(37)], streams, channels, backend.device, mixes, dtypes=dtypes))


@pytest.mark.large
@pytest.mark.parametrize(("tokens", "channels"), [(512, 7168), (70_001, 24), (3, 1_000_001)])
def test_large_shapes_match_fp64(backend, tokens, channels):
    check(*make([tokens], 4, channels, backend.device))


@settings(max_examples=30)
@given(
    leading=st.lists(st.integers(0, 3), max_size=3),
    channels=st.integers(0, 140) | st.integers(2040, 4200),
    mixes=st.booleans(),
    seed=st.integers(0, 99),
)
def test_small_integers_come_out_exactly(backend, leading, channels, mixes, seed):
    inputs, grad_out = make(leading, 4, channels, backend.device, mixes, seed)
    *inputs, grad_out = (tensor.mul(3).round() for tensor in (*inputs, grad_out))
    got = run(inputs, grad_out)
    expected = oracle.exact(inputs, grad_out)
    assert_identical(got, [right.to(ours.dtype) for ours, right in zip(got, expected, strict=True)])


@both_forms
@pytest.mark.parametrize("channels", [4104, 4099])
def test_a_token_has_the_same_bits_in_any_batch(backend, channels, mixes):
    inputs, grad_out = make([backend.rows(600)], 4, channels, backend.device, mixes)
    before = [tensor.clone() for tensor in (*inputs, grad_out)]
    whole = run(inputs, grad_out)
    assert_identical([*inputs, grad_out], before)
    assert_identical(run(inputs, grad_out), whole)
    part = run([tensor[5:8] for tensor in inputs], grad_out[5:8])
    assert_identical(part, [tensor[5:8] for tensor in whole])


def test_the_weights_and_sums_are_fp32(backend):
    (x, residual, post, comb), _ = make([1], 4, 8, backend.device)
    x.fill_(1024), residual.fill_(1024), post.fill_(1 + 2**-20), comb.fill_(-0.25)
    assert (mhc_post(x, residual, post, comb) == 2**-10).all()


def test_none_is_the_identity(backend):
    inputs, grad_out = make([5], 4, 72, backend.device, mixes=False)
    identity = torch.eye(4, device=backend.device).expand(5, 4, 4)
    oracle.check(run([*inputs, identity], grad_out)[:4], inputs, grad_out)
