import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang import block_sparse_attention, xattention_prefill, xattn_estimate
from tests.attention.xattention.oracle import LAYOUTS, assert_attention, random_mask, states
from tests.levels import up_to_level

BF16, FP16 = torch.bfloat16, torch.float16
# D, Dv and the block size. Each is a kernel of its own.
WIDTHS = up_to_level(
    [(192, 128, 128), (256, 256, 128)],
    [(32, 32, 64), (96, 96, 128), (224, 160, 64), (256, 256, 64)],
    [
        (32, 32, 128),
        (96, 64, 64),
        (128, 32, 128),
        (160, 160, 128),
        (192, 192, 128),
        (224, 224, 128),
    ],
)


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


@pytest.mark.parametrize(("dim", "value_dim", "block_size"), WIDTHS)
@pytest.mark.parametrize("causal", [True, False])
def test_any_head_size_and_narrower_values(device, dim, value_dim, block_size, causal):
    for lengths in [(1, 1), (33, 97), (256, 1264), (700, 700), (130, 4500)]:
        q, k, v = states(device, *lengths, dim=dim, value_dim=value_dim)
        inputs = q, k, v, random_mask(q, k, block_size, 0.6), block_size
        assert_attention(block_sparse_attention(*inputs, causal=causal), *inputs, causal=causal)


@pytest.mark.parametrize(("dtype", "dim"), [(FP16, 64), (BF16, 256)], ids=str)
@pytest.mark.parametrize("softcap", [1e-3, 2, 50, 1e5])
def test_a_softcap(device, dtype, dim, softcap):
    q, k, v = states(device, 300, 555, dim=dim, dtype=dtype)
    inputs, options = (q, k, v, random_mask(q, k)), {"softmax_scale": 0.5, "softcap": softcap}
    assert_attention(block_sparse_attention(*inputs, **options), *inputs, **options)


@pytest.mark.parametrize("softcap", [None, 5])
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_sinks_take_a_share_and_are_neither_scaled_nor_capped(device, dtype, softcap):
    q, k, v = states(device, 300, 333, dtype=FP16, batch=2)
    sinks = torch.tensor([[-2, 0], [4, 0], [9, 0], [-math.inf, 0]], device=device, dtype=dtype)
    mask = random_mask(q, k)
    mask[:, :, 1] = False
    inputs, options = (q, k, v, mask), {"sinks": sinks[:, 0], "softcap": softcap}
    assert_attention(block_sparse_attention(*inputs, **options), *inputs, **options)


def test_sinks_beside_huge_logits(device):
    q, k, v = (torch.ones_like(x) for x in states(device, 1, 3))
    sinks = torch.tensor([2**20, 2**20 - 99, 2**20 + 99, math.inf], device=device)
    out = xattention_prefill(q * 2**14, k, v, softmax_scale=1, sinks=sinks)
    assert out[0, :, 0, 0].tolist() == pytest.approx([0.75, 1, 0, 0], abs=1e-30)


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


@pytest.mark.parametrize(("dim", "prefix"), [(64, 0), (64, 70), (256, 0)])
def test_nan_in_a_kept_block_shows_in_the_rows_that_see_it(device, dim, prefix):
    q, k, v = states(device, 300, prefix + 300, dim=dim)
    k[:, :, prefix + 200] = math.nan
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


def test_prefill_estimates_under_the_softcap_too(device):
    q, k, v = states(device, 900, 1000, dtype=FP16, contrast=1.5)
    _, mask = xattn_estimate(q, k, softcap=3)
    assert not torch.equal(mask, xattn_estimate(q, k)[1])
    options = {"softcap": 3, "sinks": torch.arange(4.0, device=device)}
    assert_attention(xattention_prefill(q, k, v, **options), q, k, v, mask, **options)


@pytest.mark.parametrize(("q_length", "prefix"), [(900, 256), (256, 1008), (2, 127), (128, 3)])
def test_prefill_at_a_threshold_of_one_is_dense_attention(device, q_length, prefix):
    q, k, v = states(device, q_length, prefix + q_length)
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
