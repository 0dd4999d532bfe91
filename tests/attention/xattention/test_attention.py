import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang import block_sparse_attention, xattention_prefill, xattn_estimate
from tests.attention.xattention.oracle import LAYOUTS, assert_attention, random_mask, states

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.mark.parametrize(
    ("dtype", "dim", "block_size"),
    [(BF16, 64, 128), (BF16, 128, 128), (FP16, 128, 128), (FP16, 64, 64), (BF16, 128, 64)],
    ids=str,
)
@pytest.mark.parametrize("causal", [True, False])
def test_the_output_follows_the_definition(device, dtype, dim, block_size, causal):
    for length, density in [(1, 1), (block_size, 1), (block_size + 1, 0.7), (1000, 0.5)]:
        q, k, v = states(device, length, dim=dim, dtype=dtype, batch=2)
        inputs = q, k, v, random_mask(q, k, block_size, density), block_size
        assert_attention(block_sparse_attention(*inputs, causal=causal), *inputs, causal=causal)


@settings(max_examples=30)
@given(
    q_length=st.integers(1, 400),
    earlier=st.integers(0, 300) | st.integers(4000, 9000),
    density=st.sampled_from([0, 0.03, 0.5, 1]),
    causal=st.booleans(),
    softmax_scale=st.sampled_from([None, 0.01, 1.0]),
)
def test_property_any_offset_mask_and_scale(
    device, q_length, earlier, density, causal, softmax_scale
):
    q, k, v = states(device, q_length, q_length + earlier, heads=(3, 1))
    inputs = q, k, v, random_mask(q, k, density=density)
    options = {"causal": causal, "softmax_scale": softmax_scale}
    assert_attention(block_sparse_attention(*inputs, **options), *inputs, **options)


def test_scores_that_keep_rising_are_rescaled(device):
    q, k, v = states(device, 1000, heads=(1, 1))
    k = k + torch.linspace(-8, 8, 1000, device=device, dtype=BF16)[:, None]
    inputs = q + 1, k, v, random_mask(q, k, density=1)
    assert_attention(block_sparse_attention(*inputs), *inputs)


def test_dropped_blocks_are_not_read(device):
    q, k, v = states(device, 640)
    mask = random_mask(q, k, density=1)
    mask[..., 2] = mask[:, :, 3] = False
    clean = block_sparse_attention(q, k, v, mask)
    k[:, :, 256:384] = v[:, :, 256:384] = math.nan
    assert torch.equal(block_sparse_attention(q, k, v, mask), clean)
    assert not clean[:, :, 384:512].any()


def test_nan_in_a_kept_block_shows(device):
    q, k, v = states(device, 300)
    k[:, :, 200] = math.nan
    rows = block_sparse_attention(q, k, v, random_mask(q, k, density=1)).isnan().all(-1)
    assert torch.equal(rows, (torch.arange(300, device=device) >= 200).expand_as(rows))


@pytest.mark.parametrize(("q_length", "k_length"), [(0, 100), (200, 0), (300, 70)])
def test_more_queries_than_keys_and_none_of_either(device, q_length, k_length):
    q, k, v = states(device, q_length, k_length)
    inputs = q, k, v, random_mask(q, k, density=1)
    assert_attention(block_sparse_attention(*inputs, causal=False), *inputs, causal=False)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_the_layout_changes_no_bit(device, layout):
    q, k, v = states(device, 333)
    mask = random_mask(q, k)[:, :1].expand(-1, 4, -1, -1)
    out = block_sparse_attention(*map(layout, (q, k, v)), mask)
    assert torch.equal(out, block_sparse_attention(q, k, v, mask.contiguous()))


@pytest.mark.parametrize("causal", [True, False])
def test_prefill_attends_under_the_estimate_at_its_own_scale(device, causal):
    q, k, v = states(device, 1500)
    options = {"causal": causal, "softmax_scale": 0.25}
    _, mask = xattn_estimate(q, k, stride=16, norm=0.5, threshold=0.7, causal=causal)
    assert not torch.equal(mask, xattn_estimate(q, k, stride=16, threshold=0.7, causal=causal)[1])
    out = xattention_prefill(q, k, v, stride=16, threshold=0.7, **options)
    assert_attention(out, q, k, v, mask, **options)


def test_prefill_at_a_threshold_of_one_is_dense_attention(device):
    q, k, v = states(device, 900, 900 + 256)
    assert_attention(
        xattention_prefill(q, k, v, threshold=1), q, k, v, random_mask(q, k, density=1)
    )


def test_the_cpu_takes_fp32():
    q, k, v = states("cpu", 300, dtype=torch.float32)
    dense = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, enable_gqa=True
    )
    torch.testing.assert_close(xattention_prefill(q, k, v, threshold=1), dense)


@pytest.mark.large
def test_more_than_two_billion_elements(device):
    q, k, v = states(device, 65_536, heads=(1, 1), dim=128)
    q = q.repeat(1, 260, 1, 1)
    mask = random_mask(q, k, density=0.02)
    out = block_sparse_attention(q, k, v, mask)
    assert torch.equal(out, block_sparse_attention(q, k, v, mask))
    assert_attention(out[:, -2:, -512:], q[:, -2:, -512:], k, v, mask[:, -2:, -4:])
