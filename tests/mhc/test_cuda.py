"""What only the CUDA back end has."""

import pytest
import torch

from cann_ops_tilelang import mhc_post
from cann_ops_tilelang.mhc.cuda.plan import threads_for
from cann_ops_tilelang.mhc.form import Form
from tests.mhc import oracle
from tests.mhc.inputs import assert_identical, make


@pytest.mark.parametrize(
    ("channels", "threads"), [(7168, 512), (4096, 512), (2048, 256), (5120, 128), (7167, 128)]
)
def test_a_cta_is_as_large_as_a_row_keeps_busy(channels, threads):
    assert threads_for(Form(4, mixes=True), channels) == threads


@pytest.mark.cuda
def test_a_graph_replays_a_chain_of_both_passes(device):
    """Capture fails on any wait for the host, or any launch on another stream."""

    def chain(x, residual, post, comb):
        for _ in range(3):
            residual = mhc_post(x, residual, post, comb)
        return residual

    inputs, grad_out = make([64], 4, 4096, device)
    oracle.results(chain, inputs, grad_out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = oracle.results(chain, inputs, grad_out)
    for static, fresh in zip(inputs, make([64], 4, 4096, seed=1)[0], strict=True):
        static.copy_(fresh)
    graph.replay()
    assert_identical(results, oracle.results(chain, inputs, grad_out))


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
