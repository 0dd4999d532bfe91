import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang.attention.xattention import xattn_estimate
from tests.attention.xattention import oracle
from tests.attention.xattention.oracle import LAYOUTS, assert_estimate, states
from tests.levels import up_to_level

BF16, FP16 = torch.bfloat16, torch.float16
# Every stride with every block size. Each is a kernel of its own.
SETTINGS = up_to_level(
    [(BF16, 64, 128, 8), (BF16, 128, 128, 8)],
    [(FP16, 128, 128, 4), (BF16, 64, 128, 16), (BF16, 64, 64, 4), (FP16, 64, 64, 8)],
    [(BF16, 128, 64, 16)],
)


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
@pytest.mark.parametrize("causal", [True, False])
def test_sums_and_mask_follow_the_definition(device, setting, causal):
    dtype, dim, block_size, stride = setting
    for length in (
        1,
        stride - 1,
        stride,
        stride + 1,
        block_size + 3,
        256 * stride,
        290 * stride + 3,
    ):
        q, k, _ = states(device, length, dim=dim, dtype=dtype, batch=2)
        result = xattn_estimate(q, k, block_size, stride, causal=causal)
        assert_estimate(result, q, k, block_size, stride, causal=causal)


@pytest.mark.parametrize("dim", up_to_level([96], [32, 256], [160, 192, 224]))
def test_any_head_size(device, dim):
    for lengths in [(5, 5), (256, 1264), (2100, 2100)]:
        q, k, _ = states(device, *lengths, heads=(2, 1), dim=dim, contrast=0.4)
        assert_estimate(xattn_estimate(q, k), q, k)


@pytest.mark.parametrize("softcap", [1e-3, 2, 50, 1e5])
def test_a_softcap(device, softcap):
    q, k, _ = states(device, 700, 2500, dtype=FP16, contrast=1.5)
    assert_estimate(xattn_estimate(q, k, norm=2, softcap=softcap), q, k, norm=2, softcap=softcap)


@pytest.mark.parametrize("setting", SETTINGS[::2], ids=str)
def test_a_prefix_that_ends_anywhere_in_a_block_or_a_tile(device, setting):
    dtype, dim, block_size, stride = setting
    for prefix in (1, stride - 1, stride, block_size - 1, 1008, 256 * stride - 1, 130 * stride + 1):
        for length in (1, block_size, block_size + 1, 129 * stride):
            q, k, _ = states(device, length, prefix + length, (1, 1), dim, dtype)
            assert_estimate(xattn_estimate(q, k, block_size, stride), q, k, block_size, stride)


@settings(max_examples=30)
@given(
    q_length=st.integers(1, 2500),
    prefix=st.integers(0, 20).map(lambda blocks: 128 * blocks) | st.integers(0, 2500),
    heads=st.sampled_from([(1, 1), (3, 1), (6, 2), (2, 2)]),
    norm=st.sampled_from([0.5, 1, 3.0]),
    threshold=st.floats(0, 1),
    chunk_size=st.integers(1, 4000),
)
def test_property_the_queries_are_the_last_positions(
    device, q_length, prefix, heads, norm, threshold, chunk_size
):
    q, k, _ = states(device, q_length, q_length + prefix, heads)
    result = xattn_estimate(q, k, 128, 8, norm, threshold, chunk_size)
    assert_estimate(result, q, k, norm=norm, threshold=threshold)


@pytest.mark.parametrize(("q_length", "k_length"), [(1500, 77), (77, 2500), (3, 1)])
def test_lengths_are_unrelated_when_not_causal(device, q_length, k_length):
    q, k, _ = states(device, q_length, k_length)
    assert_estimate(xattn_estimate(q, k, causal=False), q, k, causal=False)


def test_a_planted_block_is_found_on_the_antidiagonal_only(device):
    q, k = torch.zeros(2, 1, 1, 1024, 64, dtype=BF16, device=device)
    q[..., 7::8, :] = 4
    k[..., 3 * 128 : 4 * 128 : 8, :] = 4  # phase 0, which meets phase 7
    k[..., 5 * 128 + 7 : 6 * 128 : 8, :] = 8  # phase 7, which does not
    _, mask = xattn_estimate(q, k)
    assert mask[0, 0, 7].nonzero().flatten().tolist() == [0, 3, 7]


@pytest.mark.parametrize("form", [list, torch.tensor, "on the device"])
def test_each_head_has_its_own_threshold(device, form):
    q, k, _ = states(device, 2000, batch=2)
    shares = [0.0, 0.5, 0.95, 1.0]
    threshold = form(shares) if callable(form) else torch.tensor(shares, device=device)
    sums, mask = xattn_estimate(q, k, threshold=threshold)
    assert_estimate((sums, mask), q, k, threshold=shares)
    assert mask[:, 0].sum(-1).max() == 2
    assert torch.equal(mask[:, 3], torch.ones_like(mask[:, 3]).tril())


def test_a_threshold_of_one_keeps_even_the_lightest_blocks(device):
    q, k, _ = states(device, 2000, contrast=2.0)
    sums, mask = xattn_estimate(q, k, threshold=1)
    assert sums[sums > 0].min() < 1e-9
    assert torch.equal(mask, torch.ones_like(mask).tril())


@pytest.mark.parametrize("threshold", [1, [1, 1]], ids=str)
@pytest.mark.parametrize("prefix", [0, 77])
def test_a_threshold_of_one_keeps_blocks_whose_sums_underflow(device, threshold, prefix):
    q, k, _ = states(device, 2048, prefix + 2048, heads=(2, 2), dim=128)
    k[:, :, :128] += 3
    sums, mask = xattn_estimate(q + 8, k, threshold=threshold)
    visible = oracle.up_to(oracle.diagonal_of(q, k, 128)).expand_as(mask)
    assert (sums[visible] == 0).sum() > 100
    assert torch.equal(mask, visible)
    assert xattn_estimate(q + 8, k, threshold=threshold, causal=False)[1].all()


def test_the_chunk_size_changes_no_bit(device):
    q, k, _ = states(device, 4500, 4500 + 384, heads=(2, 1))
    first, *others = (xattn_estimate(q, k, chunk_size=size) for size in (1, 2048, 3000, 2**40))
    for other in others:
        assert all(map(torch.equal, first, other))


@pytest.mark.parametrize("prefix", [256, 300])
def test_sink_and_recent_are_set_after_the_choice(device, prefix):
    q, k, _ = states(device, 700, prefix + 700)
    options = {"threshold": 0.3, "causal": False}
    _, plain = xattn_estimate(q, k, **options)
    sink, recent = torch.arange(8, device=device) == 0, oracle.diagonal_of(q, k, 128)
    assert (sink & ~plain).any()
    assert (recent & ~plain).any()
    assert torch.equal(xattn_estimate(q, k, keep_sink=True, **options)[1], plain | sink)
    assert torch.equal(xattn_estimate(q, k, keep_recent=True, **options)[1], plain | recent)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("length", [5, 1003])
def test_the_layout_changes_no_bit(device, layout, length):
    q, k, _ = states(device, length)
    assert all(map(torch.equal, xattn_estimate(layout(q), layout(k)), xattn_estimate(q, k)))


def test_expanded_key_heads_are_read_as_they_stand(device):
    q, k, _ = states(device, 600, heads=(4, 1))
    assert all(map(torch.equal, xattn_estimate(q, k.expand(-1, 4, -1, -1)), xattn_estimate(q, k)))


@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_poisoned_key_spares_earlier_rows_and_makes_later_ones_dense(device, poison):
    q, k, _ = states(device, 1500)
    q = q.abs()
    clean = xattn_estimate(q, k, threshold=0.5)
    k[:, :, 5 * 128 + 3] = poison
    sums, mask = xattn_estimate(q, k, threshold=0.5)
    assert torch.equal(sums[:, :, :5], clean[0][:, :, :5])
    assert torch.equal(mask[:, :, :5], clean[1][:, :, :5])
    assert sums[:, :, 5:].sum(-1).isnan().all()
    assert torch.equal(mask[:, :, 5:], torch.ones_like(mask).tril()[:, :, 5:])


def test_huge_scores_do_not_overflow(device):
    q, k, _ = states(device, 1024)
    sums, _ = xattn_estimate(q * 1e6, k * 1e6)
    torch.testing.assert_close(sums.sum(-1), torch.full_like(sums[..., 0], 16))


@pytest.mark.parametrize("shape", [(0, 300, 300), (1, 0, 256), (1, 300, 0)])
def test_empty_inputs_give_empty_results(device, shape):
    batch, q_length, k_length = shape
    q, k, _ = states(device, q_length, k_length, batch=batch)
    sums, mask = xattn_estimate(q, k, causal=False)
    assert sums.shape == mask.shape == (batch, 4, -(-q_length // 128), -(-k_length // 128))


def test_the_cpu_takes_fp32():
    q, k, _ = states("cpu", 900, dtype=torch.float32)
    assert_estimate(xattn_estimate(q, k), q, k)


@pytest.mark.large
@pytest.mark.parametrize("length", [32_768, 131_072 - 5])
def test_a_long_prompt_is_right_and_needs_little_workspace(device, length):
    q, k, _ = states(device, length, heads=(32, 8), dim=128)
    q = LAYOUTS["tokens before heads"](q)
    torch.cuda.reset_peak_memory_stats()
    sums, mask = xattn_estimate(q, k)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 256 * 2**20
    for head in (0, 17, 31):
        result = sums[:, head, None], mask[:, head, None]
        assert_estimate(result, q[:, head, None], k[:, head // 4, None])


@pytest.mark.large
def test_offsets_past_32_bits(device):
    small_q, small_k, v = states(device, 300, heads=(2, 2))
    storage = torch.empty(2**31 + 2**20, dtype=BF16, device=device)
    q, k = (storage[start:].as_strided(v.shape, (8, 2**31, 64, 1)) for start in (0, 2**16))
    q.copy_(small_q)
    k.copy_(small_k)
    assert_estimate(xattn_estimate(q, k), q, k)
