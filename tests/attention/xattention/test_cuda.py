"""XAttention on a GPU: streams, no new kernels, and the kernels for older GPUs."""

import functools

import pytest
import torch

from cann_ops_tilelang import block_sparse_attention, xattention_prefill, xattn_estimate
from cann_ops_tilelang.attention.xattention.agreement import estimate_in_stages
from tests.attention.xattention.calls import (
    assert_everything,
    everything,
)
from tests.attention.xattention.oracle import assert_attention, assert_estimate, random_mask, states


@pytest.mark.cuda
def test_the_kernels_for_ampere_are_right_on_this_gpu(device, run_as):
    run_as("sm_80")
    for length in (3, 4099):
        q, k, v = states(device, length, length + 256, dim=128, batch=2)
        assert_estimate(xattn_estimate(q, k), q, k)
        assert_estimate(estimate_in_stages(q, k, 128, 8, 0.9, 2048), q, k)
        inputs = q, k, v, random_mask(q, k)
        assert_attention(block_sparse_attention(*inputs), *inputs)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("arch", "dim", "value_dim", "softcap"), [("sm_80", 96, 32, None), ("sm_89", 224, 224, 4)]
)
def test_older_gpus_take_any_head_size(device, arch, dim, value_dim, softcap, run_as):
    run_as(arch)
    q, k, v = states(device, 700, 1001, dim=dim, value_dim=value_dim, contrast=0.4)
    sums, mask = xattn_estimate(q, k, softcap=softcap)
    assert_estimate((sums, mask), q, k, softcap=softcap)
    options = {"softcap": softcap, "sinks": torch.arange(4.0, device=device)}
    assert_attention(xattention_prefill(q, k, v, **options), q, k, v, mask, **options)


@pytest.mark.cuda
def test_no_length_compiles_anything_new(device, forbid_loading):
    xattention_prefill(*states(device, 0, 0, dim=128))
    forbid_loading()
    q, k, v = states(device, 700, 700, dim=128)
    assert_attention(xattention_prefill(q, k, v), q, k, v, xattn_estimate(q, k)[1])


@pytest.mark.cuda
def test_the_ops_queue_on_the_current_stream_and_do_not_wait(device):
    q, k, v = states(device, 1500)
    late = torch.zeros_like(k)
    run = functools.partial(everything, q, late, v, [0.9, 0.8, 0.7, 0.6])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run()
        torch.cuda._sleep(2 * 10**9)
        late.copy_(k)
        results = run()
        assert not torch.cuda.current_stream().query()
        assert_everything(results, *run.args)


@pytest.mark.cuda
def test_new_lengths_and_head_counts_compile_nothing(device, forbid_loading):
    everything(*states(device, 1), 0.9)
    forbid_loading()
    for step in range(1, 8):
        inputs = *states(device, 61 * step**2, heads=(2 * step, step)), 0.9
        assert_everything(everything(*inputs), *inputs)
