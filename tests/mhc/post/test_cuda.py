"""What only the CUDA back end has."""

import pytest
import torch

from cann_ops_tilelang import mhc_post
from tests.mhc.post import oracle
from tests.mhc.post.inputs import make


@pytest.mark.cuda
def test_a_launch_waits_for_the_kernel_that_writes_its_streams(device):
    """Launches overlap the end of the kernel before them."""
    (x, residual, post, comb), _ = make([96], 4, 7168, device)
    stepwise = residual
    for _ in range(8):
        stepwise = mhc_post(x, stepwise, post, comb)
        torch.cuda.synchronize()
    torch.cuda._sleep(10**7)
    for _ in range(8):
        residual = mhc_post(x, residual, post, comb)
    assert torch.equal(residual, stepwise)


@pytest.mark.cuda
def test_new_lengths_compile_nothing(device, forbid_loading):
    oracle.results(mhc_post, *make([0], 4, 7168, device))
    forbid_loading()
    for leading in [1], [2, 129]:
        inputs, grad_out = make(leading, 4, 7168, device)
        oracle.check(oracle.results(mhc_post, inputs, grad_out), inputs, grad_out)


@pytest.mark.cuda
@pytest.mark.parametrize(("tokens", "channels"), [(75_000, 7168), (75_000, 7171), (2**24 + 9, 8)])
def test_offsets_and_threads_past_32_bits(device, tokens, channels):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    last, last_grad = make([9], 4, channels, device)
    *inputs, grad_out = (t.new_zeros(tokens, *t.shape[1:]) for t in (*last, last_grad))
    for whole, end in zip((*inputs, grad_out), (*last, last_grad), strict=True):
        whole[-9:] = end
    got = oracle.results(mhc_post, inputs, grad_out)
    oracle.check([tensor[-9:] for tensor in got], last, last_grad)
    assert not any(tensor[:-9].any() for tensor in got)
