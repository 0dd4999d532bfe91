"""What `mhc_pre` and `mhc_post_pre` compute in both passes."""

import pytest
import torch

from cann_ops_tilelang import mhc_post, mhc_post_pre, mhc_pre
from tests.backends import deterministic
from tests.levels import up_to_level
from tests.mhc.pre import oracle
from tests.mhc.pre.checks import assert_identical, both_ops, check, each_route, each_variant, run
from tests.mhc.pre.inputs import BF16, FP16, FP32, PER_TOKEN, make


def test_an_example_worked_by_hand(backend):
    """Without a projection, the gates are those of the biases."""
    tensors, _ = make([1], 4, 8, backend.device)
    tensors["weight"].zero_(), tensors["norm_weight"].fill_(3)
    tensors["residual"][0] = torch.tensor([1.0, 2, 3, -10])[:, None]
    # Old stream i goes to new stream i + 1.
    shift = torch.eye(4, device=backend.device).roll(1, 1)
    tensors["bias"][:8], tensors["bias"][8:] = 0, 50 * shift.flatten()
    x, post, comb, pre = mhc_pre(**tensors, eps=0, post_scale=3, post_eps=0.25)
    assert (x.tolist(), post.tolist(), pre.tolist()) == ([[-3] * 8], [[1.75] * 4], [[0.5] * 4])
    torch.testing.assert_close(comb[0], shift)


@both_ops
@each_variant
@each_route
@pytest.mark.slow_on_model
def test_each_variant_matches_fp64(backend, channels, variant, fused):
    check(*make([37], 4, channels, backend.device, fused=fused, **variant))


@pytest.mark.parametrize("channels", [1, 7, 8, 71, 136, 2051, 20_488])
@pytest.mark.slow_on_model
def test_any_number_of_channels_matches_fp64(backend, channels):
    # The norm of one channel is a constant, whose gradient is all rounding error.
    check(*make([19], 4, channels, backend.device, norm=channels > 1))


@pytest.mark.parametrize(
    ("streams", "channels", "gates"),
    up_to_level(
        [(8, 136, 3)],
        [(3, 71, 3)],
        [(2, 136, 3), (5, 71, 3), (6, 136, 3), (7, 136, 3), (8, 136, 2), (5, 8, 1)],
    ),
)
@pytest.mark.slow_on_model
def test_other_numbers_of_streams_match_fp64(backend, streams, channels, gates):
    check(*make([37], streams, channels, backend.device, gates=gates, fused=True))


@pytest.mark.parametrize("fused", up_to_level([], [False], [True]))
@pytest.mark.slow_on_model
def test_one_stream_matches_fp64(backend, fused):
    """A token's `grad_comb` is then one sum, and the norm can make its terms far larger than it."""
    check(*make([37], 1, 136, backend.device, fused=fused, norm=not fused))


@pytest.mark.parametrize(
    ("dtype", "parameter_dtype", "channels"),
    up_to_level(
        [(BF16, BF16, 4096), (FP32, FP32, 136)],
        [(FP16, FP16, 136)],
        [(BF16, BF16, 71), (BF16, FP16, 4096), (FP16, FP32, 4096), (FP32, BF16, 71)],
    ),
    ids=str,
)
@pytest.mark.slow_on_model
def test_other_dtypes_match_fp64(backend, dtype, parameter_dtype, channels):
    check(*make([37], 4, channels, backend.device, dtype=dtype, parameter_dtype=parameter_dtype))


@pytest.mark.slow_on_model
def test_the_other_inputs_have_dtypes_of_their_own(backend):
    tensors, grads = make([5], 4, 136, backend.device, fused=True, given_pre=True)
    narrow = {name: tensors[name].half() for name in ("x", "post", "comb", "pre")}
    check(tensors | narrow, grads)


@each_route
@pytest.mark.parametrize("iterations", [1, 2, 21, 256])
@pytest.mark.slow_on_model
def test_every_setting_counts(backend, channels, iterations):
    settings = {"eps": 0.03, "rms_eps": 0.8, "post_scale": 1.3, "post_eps": 0.2}
    check(*make([5], 4, channels, backend.device), iterations=iterations, **settings)


@pytest.mark.large
@both_ops
@pytest.mark.parametrize(("tokens", "channels"), [(2051, 4096), (1100, 7168), (70_001, 24)])
def test_large_shapes_match_fp64(backend, tokens, channels, fused):
    check(*make([tokens], 4, channels, backend.device, fused=fused))


@both_ops
@each_route
@pytest.mark.slow_on_model
def test_a_token_has_the_same_bits_in_any_batch(backend, channels, fused):
    tensors, grads = make([1100 if backend.large else 21], 4, channels, backend.device, fused=fused)
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    whole = run(tensors, grads)
    assert_identical(tensors, before)
    with deterministic():
        assert_identical(run(tensors, grads), whole)
    for part in slice(5, 8), slice(-1, None), slice(3, 130):
        sliced = {name: tensors[name][part] for name in tensors.keys() & PER_TOKEN}
        got = run(tensors | sliced, [grad[part] for grad in grads])
        for name in got.keys() - oracle.SUMS_OVER_TOKENS:
            assert torch.equal(got[name], whole[name][part]), name


@each_variant
@each_route
@pytest.mark.slow_on_model
def test_post_pre_has_the_bits_of_post_and_then_pre(backend, channels, variant):
    tensors, _ = make([37], 4, channels, backend.device, fused=True, **variant)
    together = mhc_post_pre(**tensors)
    streams = mhc_post(*map(tensors.pop, ("x", "residual", "post", "comb")))
    assert_identical(together, (streams, *mhc_pre(streams, **tensors)))


def test_the_sum_is_rounded_before_the_norm(backend):
    """Unrounded, the two channels would differ by an amount that the norm's weight brings out."""
    tensors, _ = make([1], 4, 8, backend.device, given_pre=True)
    tensors["residual"].zero_(), tensors["pre"].fill_(1), tensors["norm_weight"].fill_(1.0038)
    tensors["residual"][0, 0], tensors["residual"][0, 1, 0] = 1, 2**-9
    assert mhc_pre(**tensors)[0].tolist() == [[1] * 8]
