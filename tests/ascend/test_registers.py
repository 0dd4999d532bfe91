"""Layouts of vector loads and stores, saturation and warps, by the manual's definitions."""

import pytest
import torch

from cann_ops_tilelang.testing import AscendModelError
from tests.ascend.snippets import Snippets

pytestmark = pytest.mark.ascend

snippets = Snippets("""
template <class T> void put(uint8_t* ub, int slot, model::Vector<T> value) {
  vsts_norm(value, (T*)(ub + 2048 + 256 * slot), 0, asc_create_mask_b8(PAT_ALL));
}
__simd_vf__ inline void narrow(__ubuf__ uint8_t* ub) {
  vector_bool all = asc_create_mask_b8(PAT_ALL);
  vector_f32 x = vlds_norm((float*)ub, 0);
  const Saturation wishes[] = {RS_DISABLE, RS_ENABLE};
  for (Saturation wish : wishes) {
    put(ub, wish, vcvt<bfloat16_t>(x, all, ROUND_R, wish, PART_EVEN, MODE_ZEROING));
    put(ub, 2 + wish, vcvt<half>(x, all, ROUND_R, wish, PART_EVEN, MODE_ZEROING));
    put(ub, 4 + wish, vcvt<fp8_e4_t>(x, all, ROUND_R, wish, PART_P0, MODE_ZEROING));
  }
  vector_f16 large = vdup(half(60000), all, MODE_ZEROING);
  put(ub, 6, vadd(large, large, all, MODE_ZEROING));
  put(ub, 7, vadd(x, x, all, MODE_ZEROING));
}
__simt_vf__ inline void in_warps(__gm__ float* x, __gm__ float* out, int active, bool meet) {
  const int i = threadIdx.x;
  const float value = x[i];
  if (i % 32 < active) {
    out[i] = asc_reduce_add(value);
    out[64 + i] = asc_reduce_max(value);
    out[128 + i] = asc_reduce_min(value);
    out[192 + i] = asc_shfl_xor(value, 5);
  }
  if (meet) asc_syncthreads();
  out[256 + i] = tl::AscendAllReduce<tl::SumOp, 64>::run(value, (float*)32);
  const float2 pair = make_float2(expf(value), rsqrtf(fabsf(value))), two = make_float2(2, 2);
  *(__gm__ float2*)(out + 320 + 2 * i) = pair * two + two - pair;
  float sine, cosine;
  sincosf(value, &sine, &cosine);
  out[512 + i] = sine + 2 * cosine + logf(fabsf(value));
  out[448 + i] = __asc_cvt_float2_to_fp8x2(make_float2(value, 1e9), __ASC_SATFINITE, __ASC_E4M3);
}
""")

BYTES = torch.randint(256, (4096,), generator=torch.Generator().manual_seed(0)).to(torch.uint8)
HALVES = BYTES.view(torch.int16)


def slots(out, dtype):
    """The registers that `put` stored."""
    return out[2048:4096].view(dtype).view(8, -1)


strided = snippets.simd("""
  vector_s16 value = vlds_norm((int16_t*)ub, 0);
  vector_bool mask = update_mask_b16(40);
  int16_t* to = (int16_t*)ub + 1024;
  to = vsstb(value, to, option << 16 | 1, mask, POST_UPDATE);
  vsstb(value, to, option << 16 | 16, all);""")


def test_block_strided_stores():
    expected = HALVES.clone().view(-1, 16)
    blocks = HALVES.view(-1, 16)
    expected[[64, 67]], expected[70, :8] = blocks[:2], blocks[2, :8]
    expected[64 + 1 + 16 :: 3][:8] = blocks[:8]
    assert torch.equal(strided(BYTES, 3)[:4096].view(torch.int16), expected.flatten())
    with pytest.raises(AscendModelError, match="no asc_mem_bar orders this store"):
        strided(BYTES, 0)
    with pytest.raises(AscendModelError, match="out of bounds"):
        strided(BYTES, 40)


loads = snippets.simd("""
  auto first = vlds_norm_postupdate((int16_t*)ub + 128, -112);
  auto second = vlds_brc_elem_postupdate(first.v1, 16);
  put(ub, 0, first.v0);
  put(ub, 1, second.v0);
  put(ub, 2, vlds_upsample(second.v1, 0));
  put(ub, 3, vlds_downsample(second.v1, 0));
  put(ub, 4, vpack<uint16_t>(vlds_norm((uint32_t*)ub, 0), LOWER));
  put(ub, 5, vpack<uint16_t>(vlds_norm((uint32_t*)ub, 0), HIGHER));
  vector_u16 index = vshrs(vlds_norm((uint16_t*)ub, 0), 6, all, MODE_ZEROING);
  put(ub, 6, vgather2((int8_t*)ub, index, update_mask_b16(100)));""")


def test_loads_packs_and_a_gather_of_bytes():
    low_halves, zeros = HALVES[:128:2], torch.zeros(64, dtype=torch.int16)
    gathered = BYTES[HALVES[:128].int() % 65536 >> 6].short() * (torch.arange(128) < 100)
    expected = [
        HALVES[128:256],
        HALVES[16].expand(128),
        HALVES[32:96].repeat_interleave(2),
        HALVES[32:288:2],
        torch.cat([low_halves, zeros]),
        torch.cat([zeros, low_halves]),
        gathered,
    ]
    assert torch.equal(slots(loads(BYTES), torch.int16)[:7], torch.stack(expected))


from_e2m1 = snippets.simd("""
  vector_f4e2m1x2 codes = vlds_norm((float4_e2m1x2_t*)ub, 0);
  put(ub, 0, vcvt<bfloat16_t>(codes, all, Quarter(option), MODE_ZEROING));""")


@pytest.mark.parametrize("part", range(4))
def test_e2m1_to_bf16(part):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    pairs = BYTES[part:256:4].long()
    expected = torch.cat([magnitudes, -magnitudes])[torch.stack([pairs % 16, pairs // 16], 1)]
    assert torch.equal(slots(from_e2m1(BYTES, part), torch.bfloat16)[0].float(), expected.flatten())


# The register changes after the function is issued, which must not reach back to it.
narrowed = snippets.add("""
  load(ub, x, 32);
  if (option[0] >= 0) asc_set_ctrl(uint64_t(option[0]) << 48);
  if (option[1]) asc_init();
  narrow(ub);
  asc_set_ctrl(asc_get_ctrl() ^ 1ull << 48);
  store(out, ub, 4096);""")
OVERFLOW, KEEP_NAN, OVERRIDE = (1 << bit - 48 for bit in (48, 50, 60))


@pytest.mark.parametrize(
    ("seed", "bits", "init", "saturates"),
    [
        (0, -1, False, (False, False)),
        (1, -1, False, (True, True)),
        (0, OVERRIDE, False, (True, True)),
        (1, OVERRIDE | OVERFLOW, False, (False, False)),
        (0, 0, False, (False, True)),
        (0, OVERFLOW, False, (False, True)),
        (0, 0, True, (True, True)),
        (1, OVERFLOW, True, (False, False)),
        (0, OVERRIDE | KEEP_NAN, False, (True, True)),
    ],
)
def test_the_control_register_decides_saturation(seed, bits, init, saturates):
    """`saturates` is for an instruction that asks not to, and for one that asks to."""
    x = torch.tensor([3.4e38, -torch.inf, torch.nan, 1.5, 0, 0, 0, 0])
    out = narrowed(x, bits, init, seed=seed)
    for index, dtype in enumerate([torch.bfloat16, torch.float16, torch.float8_e4m3fn]):
        is_fp8, largest = dtype.itemsize == 1, torch.finfo(dtype).max
        nan = torch.nan if is_fp8 and bits == OVERRIDE | KEEP_NAN else 0
        infinity = torch.nan if is_fp8 else torch.inf
        for wish in (0, 1):
            got = slots(out, dtype)[2 * index + wish].float()[:: 4 // dtype.itemsize][:4]
            top, nan_becomes = (largest, nan) if saturates[wish] else (infinity, torch.nan)
            expected = torch.tensor([top, -top, nan_becomes, 1.5])
            torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert slots(out, torch.float16)[6, 0] == (65504 if saturates[0] else torch.inf)
    assert slots(out, torch.float32)[7, 0] == torch.inf


def test_other_bits_of_the_control_register_are_refused():
    with pytest.raises(AscendModelError, match=r"unknown intrinsic: .* CTRL"):
        narrowed(None, 1 << 53 - 48, False)


warps = snippets.add("asc_vf_call<in_warps>(64, (float*)x, (float*)out, option[0], option[1]);")


@pytest.mark.parametrize(("seed", "active"), [(0, 32), (1, 24)])
def test_warps_reduce_and_shuffle_among_their_active_threads(seed, active):
    x = torch.randperm(64, generator=torch.Generator().manual_seed(0)) / 4 - 8.125
    out = warps(x, active, True, seed=seed).view(torch.float32)
    lanes = x.view(2, 32)[:, :active]
    expected = [reduce(lanes, 1, True) for reduce in (torch.sum, torch.amax, torch.amin)]
    expected.append(lanes[:, torch.arange(active) ^ 5])
    got = out[:256].view(4, 2, 32)[..., :active]
    assert torch.equal(got, torch.stack(torch.broadcast_tensors(*expected)))
    assert (out[256:320] == x.sum()).all()
    pairs = torch.stack([x.exp(), x.abs().rsqrt()], 1)
    torch.testing.assert_close(out[320:448].view(64, 2), pairs + 2)
    torch.testing.assert_close(out[512:576], x.sin() + 2 * x.cos() + x.abs().log())
    overflow = 0x7E if seed % 2 else 0x7F
    codes = x.to(torch.float8_e4m3fn).view(torch.uint8)
    assert torch.equal(out[448:512], codes + 256.0 * overflow)


def test_what_the_model_cannot_follow_in_a_warp_is_reported():
    with pytest.raises(AscendModelError, match=r"lane 2., which isn't active"):
        warps(torch.ones(64), 20, True)
    with pytest.raises(AscendModelError, match="in different warp functions"):
        warps(torch.ones(64), 24, False)


wide_products = snippets.simd("""
  auto signed_pair = vmull(vlds_norm((int32_t*)ub, 0), vlds_norm((int32_t*)ub, 64), all);
  auto pair = vmull(vlds_norm((uint32_t*)ub, 0), vlds_norm((uint32_t*)ub, 64), update_mask_b32(9));
  put(ub, 0, signed_pair.v0);
  put(ub, 1, signed_pair.v1);
  put(ub, 2, pair.v0);
  put(ub, 3, pair.v1);""")


def test_the_widening_multiply_gives_both_halves():
    a, b = BYTES[:512].view(torch.int32).view(2, 64).long()
    unsigned = (a % 2**32) * (b % 2**32) * (torch.arange(64) < 9)
    expected = torch.cat([product.view(torch.int32).view(64, 2).T for product in (a * b, unsigned)])
    assert torch.equal(slots(wide_products(BYTES), torch.int32)[:4], expected)
