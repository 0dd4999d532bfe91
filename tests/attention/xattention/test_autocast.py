"""XAttention under autocast."""

import torch

from cann_ops_tilelang import xattention_prefill
from cann_ops_tilelang.attention.xattention.agreement import estimate_in_stages
from tests.attention.xattention.oracle import assert_estimate, states


def test_autocast_lowers_the_states_but_not_the_sums(device):
    q, k, v = states(device, 300, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        result, out = estimate_in_stages(q, k, 128, 8, 0.9, 128), xattention_prefill(q, k, v)
    lowered = q.bfloat16(), k.bfloat16(), v.bfloat16()
    assert_estimate(result, *lowered[:2])
    assert torch.equal(out, xattention_prefill(*lowered))
