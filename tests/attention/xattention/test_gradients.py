"""XAttention has no backward pass, and says so."""

import pytest
import torch

from cann_ops_tilelang import xattention_prefill, xattn_estimate
from tests.attention.xattention.oracle import states


def test_the_estimate_is_a_constant_and_the_attention_refuses_a_backward(device):
    q, k, v = (x.requires_grad_() for x in states(device, 300))
    assert not xattn_estimate(q, k)[0].requires_grad
    with pytest.raises(NotImplementedError, match="xattention_prefill is forward only"):
        xattention_prefill(q, k, v).sum().backward()
    sinks = torch.zeros(4, device=device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="xattention_prefill is forward only"):
        xattention_prefill(*states(device, 300), sinks=sinks).sum().backward()
