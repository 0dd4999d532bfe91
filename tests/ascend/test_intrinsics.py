"""The model's register instructions, against PyTorch's rounding and the manual's definitions."""

import pytest
import tilelang.ascend.language as T
import torch
from tilelang.ascend.language import simd as S

from cann_ops_tilelang.testing import ascend_model
from tests.ascend.edits import replacing
from tests.ascend.kernels import on_registers

pytestmark = pytest.mark.ascend


def run(function, pairs, out_dtype, results, seed=0, edit=None):
    """The results of `function` on each row's two registers, as [results, rows, lanes]."""
    names = [str(dtype).removeprefix("torch.") for dtype in (pairs.dtype, out_dtype)]
    with ascend_model(seed, edit=edit) as model:
        out = model.empty((len(pairs), results, 256 // out_dtype.itemsize), out_dtype)
        model.launch(on_registers(function, *names, results), pairs, out)
    return out.transpose(0, 1)


def random_pairs(low, high, dtype):
    shape = (4, 2, 256 // dtype.itemsize)
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected.to(got.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "bfloat16", "float16"])
def test_conversions_round_to_nearest_even(name):
    dtype = getattr(torch, name)
    codes = torch.arange(1 << 8 * dtype.itemsize).to(torch.uint8 if name[5] == "8" else torch.int16)
    exact = codes.view(dtype).double()
    exact = exact[exact.isfinite()].sort().values
    ties = ((exact[1:] + exact[:-1]) / 2).float()
    near = [ties.nextafter(torch.tensor(limit)) for limit in (-torch.inf, torch.inf)]
    values = torch.cat([exact.float(), ties, *near])
    specials = torch.tensor([torch.inf, -torch.inf, torch.nan])
    values = torch.cat([specials, values, torch.zeros(-(len(values) + 3) % 64)]).view(-1, 1, 64)

    def there_and_back(a, _):
        narrow = [S.vcvt(a, name, sat=sat, part=part) for sat, part in [(False, 0), (True, 1)]]
        return [S.vcvt(narrow[i], "float32", part=j) for i, j in [(0, 0), (1, 1), (0, 1)]]

    pairs, as_asked = values.repeat(1, 2, 1), replacing(r"asc_init\(\);", "asc_set_ctrl(0);")
    plain, saturated, other = run(there_and_back, pairs, torch.float32, 3, 0, as_asked).flatten(1)
    expected, largest = values.flatten().to(dtype).float(), torch.finfo(dtype).max
    assert_same(plain[3:], expected[3:])
    assert_same(plain[:3], specials * (torch.nan if dtype.itemsize == 1 else 1))
    assert_same(saturated, torch.cat([torch.tensor([largest, -largest, 0]), expected[3:]]))
    assert not other.any()


def test_masks_zero_merge_and_select():
    @T.macro
    def masked(a, b):
        positive = S.vcmps(a, 0, op="gt")
        merged = S.alloc_var("int32")
        merged = b
        merged = S.vadds(a, 1, positive, "MODE_MERGING")
        ones = S.vdup(1, "int32")
        words, thirds = S.pset(32), S.pset(32, "PAT_M3")
        bytes_under_a_word_mask = S.vdup(T.uint8(255), "uint8", words)
        return (
            S.vadd(a, b, positive),
            merged,
            S.vsel(a, b, positive),
            S.vsel(ones, b, S.vcmp(a, b, positive, "lt")),
            S.vadd(a, b, thirds),
            S.vadd(a, b, S.update_mask(5)),
            T.reinterpret(bytes_under_a_word_mask, "int32x64"),
        )

    pairs = random_pairs(-9, 9, torch.int32)
    (a, b), lane = pairs.unbind(1), torch.arange(64)
    expected = [
        (a + b) * (a > 0),
        torch.where(a > 0, a + 1, b),
        torch.where(a > 0, a, b),
        torch.where((a > 0) & (a < b), 1, b),
        (a + b) * (lane % 3 == 0),
        (a + b) * (lane < 5),
        torch.full_like(a, 255),
    ]
    assert_same(run(masked, pairs, torch.int32, 7), torch.stack(expected))


def test_instructions_across_lanes():
    def across(a, b):
        mask = S.vcmps(b, 0, op="gt")
        return [
            S.vusqz(mask),
            S.vsqz(a, mask),
            S.vcadd(a, mask),
            S.vcmax(a, mask),
            S.vcmin(a, mask),
            S.vcgadd(a, mask),
            S.vselr(a, b),
            *S.vintlv(a, b),
            *S.vdintlv(a, b),
            S.vshrs(a, 2),
        ]

    pairs = random_pairs(-99, 99, torch.int32)
    results = run(across, pairs, torch.int32, 12)
    for (a, b), got in zip(pairs, results.unbind(1), strict=True):
        mask = b > 0
        expected = [
            mask.cumsum(0) - mask.long(),
            a[mask],
            a[mask].sum(0, keepdim=True),
            torch.stack(a.where(mask, -100).max(0)),
            torch.stack(a.where(mask, 100).min(0)),
            (a * mask).view(8, 8).sum(1),
            a[b % 64],
            *torch.stack([a, b], 1).view(2, 64),
            *torch.cat([a, b]).view(64, 2).T,
            a // 4,
        ]
        padded = [torch.nn.functional.pad(lanes, (0, 64 - len(lanes))) for lanes in expected]
        assert_same(got, torch.stack(padded))


def test_histograms_accumulate_over_the_active_bytes():
    @T.macro
    def histograms(a, b):
        bins = S.alloc_local((4,), "uint16")
        mask = S.vcmp(a, b, op="lt")
        for i in (0, 1):
            bins[i] = S.vdup(T.uint16(1), "uint16")
            bins[2 + i] = S.vdup(T.uint16(1), "uint16")
            S.dhistv2(bins[i], a, mask, bin=i)
            S.chistv2(bins[2 + i], a, mask, bin=i)
        return bins[0], bins[1], bins[2], bins[3], S.vunpack(a, 0), S.vunpack(a, 1)

    pairs = random_pairs(0, 256, torch.uint8)
    results = run(histograms, pairs, torch.uint16, 6).int()
    for (a, b), got in zip(pairs, results.unbind(1), strict=True):
        counts = a[a < b].bincount(minlength=256)
        assert_same(got.flatten(), torch.cat([counts + 1, counts.cumsum(0) + 1, a]))


def test_floats_round_as_on_the_chip():
    @T.macro
    def floats(a, b):
        fused = S.alloc_var("float32")
        fused = S.vneg(S.vmul(a, b))
        S.vmula(fused, a, b)
        return fused, S.vdiv(a, b, precision="exact"), S.vcadd(a), S.vmax(a, b)

    pairs = torch.randn(4, 2, 64, generator=torch.Generator().manual_seed(0))
    pairs[0, :, :2] = torch.tensor([[-0.0, 0.0], [0.0, -0.0]])
    a, b = pairs.unbind(1)
    fused, quotient, total, larger = run(floats, pairs, torch.float32, 4)
    assert_same(fused, a.double() * b.double() - (a * b).double())
    assert_same(quotient, a / b)
    assert not larger[0, :2].signbit().any()
    while a.shape[1] > 1:
        a = a[:, ::2] + a[:, 1::2]
    assert_same(total[:, :1], a)
