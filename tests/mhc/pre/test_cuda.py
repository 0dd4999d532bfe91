"""What only the CUDA back end has."""

import pytest
import torch

from cann_ops_tilelang._cuda import AMPERE
from tests.levels import up_to_level
from tests.mhc.pre import oracle
from tests.mhc.pre.checks import assert_identical, both_ops, check, each_route, run
from tests.mhc.pre.inputs import PER_TOKEN, make

pytestmark = pytest.mark.cuda


@both_ops
@each_route
def test_each_launch_waits_for_what_it_reads(device, channels, fused):
    """Launches overlap the end of the kernel before them, if they are queued in time."""
    calls = [make([200], 4, channels, device, fused=fused, seed=seed) for seed in range(4)]
    expected = [run(*call) for call in calls]
    torch.cuda._sleep(10**8)
    for call, right in zip([run(*call) for call in calls], expected, strict=True):
        assert_identical(call, right)


@both_ops
@each_route
def test_new_lengths_compile_nothing(device, forbid_loading, channels, fused):
    run(*make([0], 4, channels, device, fused=fused))
    forbid_loading()
    for leading in [1], [2, 129], [1100]:
        check(*make(leading, 4, channels, device, fused=fused))


@pytest.mark.parametrize("arch", up_to_level([], [AMPERE], ["sm_86"]))
def test_the_kernels_of_older_gpus(device, run_as, arch):
    run_as(arch)
    check(*make([300], 4, 1096, device, fused=True))


@pytest.mark.parametrize(("tokens", "channels"), [(135_000, 4096), (2**24 + 9, 8)])
def test_offsets_and_threads_past_32_bits(device, tokens, channels):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")

    def at_the_end(last):
        whole = last.new_zeros(tokens, *last.shape[1:])
        whole[-9:] = last
        return whole

    tensors, grads = make([9], 4, channels, device)
    padded = {name: at_the_end(tensors[name]) for name in tensors.keys() & PER_TOKEN}
    got = run(tensors | padded, [*map(at_the_end, grads)])
    last = {name: got[name][-9:] for name in got.keys() - oracle.SUMS_OVER_TOKENS}
    oracle.check(got | last, tensors, grads)
    assert not got["grad_residual"][:-9].any()
