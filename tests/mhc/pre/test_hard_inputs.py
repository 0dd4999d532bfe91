"""Both ops on empty tensors, odd layouts, extreme values and NaN."""

import math

import pytest
import torch

from tests.mhc.pre import oracle
from tests.mhc.pre.checks import both_ops, check, each_route, run
from tests.mhc.pre.inputs import make
from tests.tensors import strided, transposed, unaligned


@both_ops
@pytest.mark.parametrize("leading", [[], [2, 1, 3], [0], [2, 0]], ids=str)
@pytest.mark.slow_on_model
def test_any_leading_dimensions_and_no_tokens(backend, leading, fused):
    check(*make(leading, 4, 136, backend.device, fused=fused))


def broadcast(tensor):
    return tensor[:1].expand(tensor.shape)


@pytest.mark.parametrize("laid_out", [strided, transposed, unaligned, broadcast])
@pytest.mark.parametrize("channels", [71, 136, 4096])
@pytest.mark.slow_on_model
def test_any_layout(backend, channels, laid_out):
    tensors, grads = make([2, 3], 4, channels, backend.device, fused=True, given_pre=True)
    check({name: laid_out(each) for name, each in tensors.items()}, [*map(laid_out, grads)])


@each_route
def test_streams_of_zeros_with_a_tiny_rms_eps(backend, channels):
    """Both norms then multiply by 1e10, whose fourth power is past FP32."""
    tensors, grads = make([5], 4, channels, backend.device)
    tensors["residual"].zero_()
    check(tensors, grads, rms_eps=1e-20)


@each_route
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_the_size_of_the_streams_does_not_matter(backend, channels, size):
    tensors, grads = make([5], 4, channels, backend.device)
    tensors["residual"] *= size
    check(tensors, grads, rms_eps=1e-30)


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_nor_does_that_of_the_gradients(backend, size):
    tensors, grads = make([5], 4, 136, backend.device)
    check(tensors, [grad * size for grad in grads])


@each_route
def test_logits_of_a_hundred(backend, channels):
    """Among them are a row and a column of `comb` that are negative throughout."""
    tensors, grads = make([19], 4, channels, backend.device)
    of_comb = [1, -1, 1, 1], [-1, -1, -1, -1], [1, -1, 0, 1], [0, -1, 1, -1]
    signs = torch.tensor([[1, -1, 0, 1], [-1, 1, 1, 0], *of_comb], device=backend.device)
    tensors["bias"] += 100 * signs.flatten()
    check(tensors, grads)


@both_ops
@each_route
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.nan_in_cube
@pytest.mark.slow_on_model
def test_nan_stays_in_its_token(backend, value, channels, fused):
    tensors, grads = make([21], 4, channels, backend.device, fused=fused)
    clean = run(tensors, grads)
    tensors["residual"][3, 1, -1] = grads[-4][20, 0] = value
    got = run(tensors, grads)
    for name in got.keys() - oracle.SUMS_OVER_TOKENS:
        spoilt = [3, 20] if name.startswith("grad") else [3]
        others = [token for token in range(21) if token not in spoilt]
        assert torch.equal(got[name][others], clean[name][others]), name
        assert not any(got[name][token].isfinite().all() for token in spoilt), name
    assert all(got[name].isnan().any() for name in oracle.SUMS_OVER_TOKENS)
