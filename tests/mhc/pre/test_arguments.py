"""What `mhc_pre` and `mhc_post_pre` refuse, eagerly and in a fake."""

import math
import re

import numpy as np
import pytest
import torch

from cann_ops_tilelang import mhc_post_pre, mhc_pre
from tests.mhc.pre.checks import assert_identical, both_ops, op_for
from tests.mhc.pre.inputs import make
from tests.tensors import elsewhere

NAMES = ("residual", "weight", "scale", "bias", "norm_weight", "pre")
FLOATS = "must have dtype torch.bfloat16, torch.float16 or torch.float32, got torch.float64"


def arguments(device="cpu", fused=False, streams=4):
    return make([2, 3], streams, 8, device, given_pre=True, fused=fused)[0]


BAD = [
    *((name, torch.Tensor.double, TypeError, FLOATS) for name in NAMES),
    ("residual", lambda t: t[0, 0, 0], ValueError, "must have shape [..., n, C]"),
    ("weight", lambda t: t[:8], ValueError, "[n(n + 2), nC] for 3 scales = [24, 32], got [8, 32]"),
    ("weight", lambda t: t.T, ValueError, "= [24, 32], got [32, 24]"),
    ("weight", lambda t: t.view(24, 4, 8), ValueError, "= [24, 32], got [24, 4, 8]"),
    ("scale", lambda t: t[0], ValueError, "must have shape [gates], got []"),
    ("scale", lambda t: t[:0], ValueError, "number of gates must be from 1 to 3, got 0"),
    ("scale", lambda t: t.repeat(2), ValueError, "number of gates must be from 1 to 3, got 6"),
    ("bias", lambda t: t[:8], ValueError, "must have shape [n(n + 2)] = [24], got [8]"),
    ("norm_weight", lambda t: t[None], ValueError, "must have shape [C] = [8], got [1, 8]"),
    ("pre", lambda t: t[..., None], ValueError, "[..., n] = [2, 3, 4], got [2, 3, 4, 1]"),
]


@both_ops
@pytest.mark.parametrize(("name", "spoil", "error", "message"), BAD)
def test_a_bad_tensor_is_named(device, name, spoil, error, message, fused):
    for given in arguments(device, fused), arguments("meta", fused):
        with pytest.raises(error, match=f"^{name}.*{re.escape(message)}"):
            op_for(given)(**given | {name: spoil(given[name])})


@pytest.mark.parametrize("name", ["x", "post", "comb"])
def test_the_arguments_of_mhc_post_are_checked_too(name):
    given = arguments(fused=True)
    with pytest.raises(TypeError, match=f"^{name} {FLOATS}"):
        mhc_post_pre(**given | {name: given[name].double()})


@both_ops
def test_what_is_no_tensor_is_named(fused):
    given = arguments(fused=fused)
    for name in given:
        with pytest.raises(TypeError, match=f"^{name} must be .*Tensor.*, got list"):
            op_for(given)(**given | {name: [1.0]})


@pytest.mark.parametrize("name", NAMES[1:])
def test_another_device_is_named(device, name):
    given = arguments(device)
    with pytest.raises(ValueError, match=f"^{name} must be on {device}"):
        mhc_pre(**given | {name: elsewhere(given[name])})


@both_ops
@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("iterations", 0, ValueError, "from 1 to 256, got 0"),
        ("iterations", 257, ValueError, "from 1 to 256, got 257"),
        ("iterations", 20.0, TypeError, "an int, got float"),
        ("eps", -1e-6, ValueError, "from 0 to 1e30, got -1e-06"),
        ("eps", None, TypeError, "a number, got NoneType"),
        ("rms_eps", 0, ValueError, "positive, from 1e-30 to 1e30, got 0.0"),
        ("post_scale", math.inf, ValueError, "from 0 to 1e30, got inf"),
        ("post_eps", math.nan, ValueError, "from 0 to 1e30, got nan"),
    ],
)
def test_a_bad_setting_is_named(name, value, error, message, fused):
    given = arguments(fused=fused)
    with pytest.raises(error, match=f"^{name} must be {message}"):
        op_for(given)(**given, **{name: value})


def test_settings_may_be_numpys():
    got = mhc_pre(**arguments(), iterations=np.int8(3), eps=np.float32(0.25))
    assert_identical(got, mhc_pre(**arguments(), iterations=3, eps=0.25))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1, 0, 8), "streams n must be from 1 to 8, got 0"),
        ((1, 9, 8), "streams n must be from 1 to 8, got 9"),
        ((1, 4, 0), f"channels C must be from 1 to {2**27}, got 0"),
        ((1, 4, 2**27 + 1), f"channels C must be from 1 to {2**27}, got {2**27 + 1}"),
        ((2**15, 2**15 + 1, 4, 8), f"tokens must be from 0 to {2**30}, got {2**30 + 2**15}"),
    ],
)
def test_sizes_are_limited(device, shape, message):
    given = arguments(device)
    with pytest.raises(ValueError, match=message):
        mhc_pre(**given | {"residual": given["residual"].sum().expand(shape)})
