"""The gradient of the log-sum-exp, and gradients that repeat bit for bit."""

import functools
import math

import pytest
import torch

from cann_ops_tilelang.attention.nsa import (
    selected_attention,
)
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import (
    BUILDS,
    DEFAULT,
    offsets,
    qkv,
    random_blocks,
)


@pytest.mark.parametrize("build", BUILDS[:2], ids=str)
def test_the_log_sum_exp_has_a_gradient(device, schedule, build):
    """Through it, two halves of each list merge into the whole."""
    cu_seqlens = offsets([300], device)
    listed = random_blocks(build, 300, cu_seqlens)

    def merged(q, k, v):
        parts = [
            torch.ops.cann_ops_tilelang.selected_attention(
                q, k, v, half, build.block_size, cu_seqlens, None, schedule, None
            )
            for half in (listed.where(listed % 2 == odd, -1) for odd in (0, 1))
        ]
        weights = (torch.stack([lse for _, lse in parts]) * math.log(2)).softmax(0)
        return (torch.stack([out for out, _ in parts]) * weights[..., None]).sum(0).to(q.dtype)

    def whole(q, k, v):
        return oracle.selected(q, k, v, listed, build.block_size, cu_seqlens)

    oracle.assert_matches(merged, whole, qkv(build, 300, device))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.cuda
@pytest.mark.usefixtures("deterministic")
def test_deterministic_algorithms_repeat_bit_for_bit(device, schedule):
    cu_seqlens = offsets([6000], device)
    listed, inputs = random_blocks(DEFAULT, 6000, cu_seqlens), qkv(DEFAULT, 6000, device)
    attend = functools.partial(
        selected_attention,
        block_indices=listed,
        block_size=64,
        cu_seqlens=cu_seqlens,
        schedule=schedule,
    )
    first, *others = (oracle.with_gradients(attend, inputs) for _ in range(4))
    assert all(all(map(torch.equal, first, other)) for other in others)
    torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, oracle.with_gradients(attend, inputs), atol=1e-3, rtol=1e-2)
