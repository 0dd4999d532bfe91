"""The oracle against values worked out by hand, and against transformers."""

import math

import pytest
import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4

from tests.attention.compressor import oracle
from tests.attention.compressor.inputs import Shape, make


def test_overlap_takes_the_first_half_from_the_group_before():
    values = torch.tensor([[1.0, 10], [2, 20], [3, 30], [4, 40], [5, 50]])
    bias = torch.tensor([[0, 0], [math.log(3), 0]])
    entries, cu_entries = oracle.compress(
        values, 0 * values, torch.tensor([0, 5]), 2, bias=bias, overlap=True
    )
    assert entries.flatten().tolist() == pytest.approx([15, (1 + 3 * 2 + 30 + 40) / 6])
    assert cu_entries.tolist() == [0, 2]


@pytest.mark.parametrize("overlap", [False, True])
def test_it_is_the_compressor_of_transformers(overlap):
    case = make(Shape(4, overlap, 8, [torch.float32] * 3), [19])
    stock, *_ = modeling_deepseek_v4.compress_kv(
        case.values[None], case.gates[None], case.bias, torch.arange(20)[None], None, int(overlap)
    )
    torch.testing.assert_close(case.call(oracle.compress)[0], stock[0, :4])
