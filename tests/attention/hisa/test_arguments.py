"""What the indexer refuses, and its defaults."""

import re

import pytest
import torch

from cann_ops_tilelang import hisa_indexer
from tests.attention.hisa.bad_arguments import BAD_ARGUMENTS, bad_call
from tests.attention.hisa.calls import OP
from tests.attention.hisa.inputs import causal, integers, normal


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_bad_arguments_are_named(backend, message):
    with pytest.raises(BAD_ARGUMENTS[message][0], match=re.escape(message)):
        hisa_indexer(**bad_call(backend, message))


def test_tensors_on_two_devices_are_refused(backend):
    inputs = normal(causal(3, 500), 500, 16, 64).to(backend.device)
    stray = inputs.weights.to("meta" if backend.device == "cpu" else "cpu")
    with pytest.raises(ValueError, match=f"weights must be on {inputs.q.device}, like q, got"):
        hisa_indexer(*inputs._replace(weights=stray))


def test_the_op_and_the_function_have_the_same_defaults(backend):
    inputs = integers([(0, 9000)], 9000).to(backend.device)
    assert torch.equal(OP(**inputs._asdict()), hisa_indexer(*inputs))


BAD_OFFSETS = {
    "sequence_offsets must be Tensor or None, got list": (TypeError, [0, 9]),
    "sequence_offsets must have dtype torch.int32, got torch.int64": (TypeError, torch.arange(2)),
    "sequence_offsets must have shape [S + 1], got [1, 2]": (ValueError, torch.ones(1, 2).int()),
    "sequence_offsets, must be from 1 to 65537, got 0": (ValueError, torch.ones(0).int()),
    "sequence_offsets, must be from 1 to 65537, got 65538": (ValueError, torch.ones(65_538).int()),
    "sequence_offsets must be on cpu, like q, got meta": (
        ValueError,
        torch.ones(2, dtype=torch.int32, device="meta"),
    ),
}


@pytest.mark.parametrize("message", BAD_OFFSETS)
def test_bad_offsets_are_named(message):
    error, offsets = BAD_OFFSETS[message]
    with pytest.raises(error, match=re.escape(message)):
        hisa_indexer(*normal([(0, 9)], 9), offsets)
