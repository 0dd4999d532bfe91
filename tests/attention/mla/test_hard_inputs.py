"""Lists and values that break a careless kernel. Every row that no query lists holds NaN."""

import pytest
import torch

from tests.attention.mla import oracle
from tests.attention.mla.inputs import (
    EACH_READER,
    INT32,
    INT64,
    OTHER_READERS,
    ROWS,
    Case,
    Random,
    by_device,
    draw,
    format_in,
    large,
    not_on_ascend,
    same_bits,
    settings_of,
    stored,
    v4_pages,
)
from tests.backends import fp64
from tests.levels import slow_on_model


@pytest.fixture(params=[1, large(40)], ids=["few", "many"])
def copies(request):
    """Of a test's queries. A few share their lists among SMs, and many do not."""
    return request.param


def with_lists(device, heads, form, lists, copies=1, **options):
    random, count = Random(device), max(map(len, lists))
    lists = [[*each, *[-1] * (count - len(each))] for each in lists] * copies
    q, keys = random.normal(len(lists), heads, 576), random.normal(ROWS, 576)
    return Case.of(q, keys, torch.tensor(lists, dtype=torch.int32, device=device), form, **options)


@EACH_READER
def test_skipped_indices_read_neither_the_first_slot_nor_the_last(device, heads, form, copies):
    lists = [
        [5, -1, 9, -1],
        [-1] * 64 + [7, 8],
        [-1] * 700 + [3],
        [4, *[-1] * 500, *range(1, 70)],
        [INT32.min, 6, INT32.max, ROWS, -2, ROWS + 1, -ROWS, 2**24, 2**30 + 5, 11],
    ]
    case = with_lists(device, heads, form, lists, copies)
    assert oracle.keys_of(case.kv, None, torch.tensor([0, ROWS - 1], device=device)).isnan().all()
    case.check()


@EACH_READER
@pytest.mark.parametrize("sinks", [False, True], ids=["plain", "sinks"])
def test_a_query_with_no_valid_index_gives_zeros(device, heads, form, copies, sinks):
    lists = [[-1] * 200, range(70), [ROWS] * 200, [INT32.min]]
    sinks = torch.zeros(heads, device=device) if sinks else None
    out, lse, grads = with_lists(device, heads, form, lists, copies, sinks=sinks).check()
    assert (lse[[0, 2, 3]] == -torch.inf).all()
    assert not any(x[[0, 2, 3]].any() for x in (out, grads.get("q", out)))


@pytest.mark.nan_in_cube
@EACH_READER
def test_a_padded_query_may_hold_nan(device, heads, form):
    case = with_lists(device, heads, form, [range(70), [-1], range(9)])
    padded = case.but(q=case.q.clone())
    padded.q[1] = torch.nan
    grad_out = case.grad_out()
    out, lse, grads = padded.with_gradients(grad_out)
    oracle.check(case, out, lse, grad_out, grads)


@EACH_READER
def test_a_repeated_index_counts_each_time(device, heads, form, copies):
    lists = [[3] * 300, [3, 3, 4], [*range(64)] * 4, [1] * 299 + [2]]
    with_lists(device, heads, form, lists, copies).check()


@pytest.mark.parametrize(
    ("heads", "form"), [(8, "paged"), slow_on_model(64, "fp8"), not_on_ascend(16, "v4+extra")]
)
@pytest.mark.parametrize(
    ("dtype", "offsets"),
    [
        (torch.int32, [INT32.max, INT32.min, -INT32.max, 9 - INT32.max, 1]),
        (torch.int64, [INT64.max, INT64.min, 2**32, -(2**32), 2**31, 9 - INT32.max, 2**32 + 1]),
    ],
    ids=["int32", "int64"],
)
def test_an_index_and_its_offset_do_not_wrap_around(device, heads, form, dtype, offsets):
    lists = [[0, 1, 5, INT32.max, INT32.max - 3, INT32.min, INT32.min + 4, -1]] * len(offsets)
    offsets = torch.tensor(offsets, dtype=dtype, device=device)
    _, lse, _ = with_lists(device, heads, form, lists, offsets=offsets).check()
    assert lse[:2].isinf().all()
    assert lse[-2].isfinite().all()


@pytest.mark.parametrize("form", ["paged", "fp8"])
def test_the_most_slots_that_an_index_can_name(device, form):
    """All pages are the same memory."""
    case = with_lists(device, 16, form, [range(64)] * 3)
    for page in (1, 63):
        pages = INT32.max // page
        kv = case.kv[:1, :page].expand(pages, page, -1)
        indices = (pages * page - case.indices.long() * 1_000_003).int()
        one_page = case.but(indices=(indices % page).where(indices < pages * page, -1))
        oracle.check(one_page, *case.but(kv=kv, indices=indices).run())


@pytest.mark.no_ascend
@pytest.mark.parametrize("page", [2, 254])
def test_the_most_slots_in_each_of_two_caches(device, page):
    """All pages of a cache are the same memory."""
    random, pages = Random(device), INT32.max // page
    kv, extra_kv = (v4_pages(stored(random.normal(page, 512), "v4"), page) for _ in range(2))
    far = (pages * page - torch.arange(70, device=device) * 1_000_003).int().repeat(3, 1)
    near, q = (far % page).where(far < pages * page, -1), random.normal(3, 16, 512)
    wide, extra_wide = (each.expand(pages, -1, -1) for each in (kv, extra_kv))
    results = Case(q, wide, far, extra_kv=extra_wide, extra_indices=far[:, :9]).run()
    oracle.check(Case(q, kv, near, extra_kv=extra_kv, extra_indices=near[:, :9]), *results)


def spoil(cache, slot, elements, byte=0x7F):
    slots = torch.tensor([slot], device=cache.device)
    rows = oracle.rows_of(cache, slots)
    rows[0, elements] = byte if oracle.is_quantized(cache) else torch.nan
    oracle.put_rows(cache, slots, rows)


@pytest.mark.nan_in_cube
@EACH_READER
def test_nan_in_a_listed_row_reaches_only_the_queries_that_list_it(device, heads, form, copies):
    lists = [range(150), range(1, 150), [*range(1, 150), 0], range(1, 5)]
    case = with_lists(device, heads, form, lists, copies)
    clean = case.run()
    spoil(case.kv, 0, 300)
    if case.extra_kv is not None:
        spoil(case.extra_kv, ROWS, 300)
    for got, expected in zip(case.run(), clean, strict=True):
        assert got[::2].isnan().all()
        assert same_bits(got[1::2], expected[1::2])


def with_logits(device, tokens, heads, form, column, factor, **options):
    """Each query lists all rows in order. Their logits are `column * factor * softmax_scale`."""
    keys = Random(device).normal(-(-len(column) // ROWS) * ROWS, 576)
    q = keys.new_zeros(tokens, heads, 576)
    q[..., 520], keys[: len(column), 520] = factor, column
    indices = torch.arange(len(column), dtype=torch.int32, device=device).repeat(tokens, 1)
    return Case.of(q, keys, indices, form, exact_scores=True, **options)


@EACH_READER
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("count", [8, large(700)])
def test_tied_logits_of_1e8(device, heads, form, copies, sign, count):
    column = torch.full([count], sign * 49152.0)
    case = with_logits(device, 4 * copies, heads, form, column, 49152)
    _, lse, _ = case.check()
    assert (sign * lse > 1e8).all()


@EACH_READER
def test_logits_of_1e8_among_small_ones_and_a_sink(device, heads, form, copies):
    """Even heads see eight tied peaks in several tiles. Odd ones see eight pits."""
    column = torch.linspace(-1e-3, 1e-3, 150)
    column[[20, 21, 63, 64, 100, 127, 130, 149]] = 49152
    factor = 49152 * (-1) ** torch.arange(heads)
    sinks = torch.full([heads], 3.0, device=device)
    with_logits(device, 4 * copies, heads, form, column, factor, sinks=sinks).check()


@EACH_READER
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_extremes_of_the_scale(device, heads, form, scale):
    case = with_logits(device, 2, heads, form, torch.arange(150) % 16, 2, softmax_scale=scale)
    out, lse = case.run()
    lists = {name: x for name, x in case.tensors().items() if name.endswith("indices")}
    peaks = {name: x.where(x % 16 == 15, -1) for name, x in lists.items()}
    tied = case if scale < 1 else case.but(**peaks, softmax_scale=1e-30)
    oracle.expect(tied)[1]["out"].check("out", out)
    oracle.expect(case)[1]["lse"].check("lse", lse)


@EACH_READER
@pytest.mark.parametrize("order", ["rising", "falling"])
def test_logits_that_move_steadily_along_the_list(device, heads, form, copies, order):
    """From head to head, a tile of 64 adds from 0.1 to 30: on both sides of any threshold."""
    count = by_device(device, 150, 1100)
    factor = torch.logspace(-1, 1.5, heads) * 24 / 64 * (1 if order == "rising" else -1)
    with_logits(
        device, by_device(device, 1, 4) * copies, heads, form, torch.arange(count), factor
    ).check()


def with_every_byte(scales, form="fp8"):
    """Rows that hold each of the 254 finite bytes, in random places."""
    random, width = Random(scales.device), {"v4": 448, "e4m3": 576}.get(format_in(form), 512)
    codes = (random.uniform(ROWS, width).argsort(1) % 256).to(torch.uint8)
    codes[codes & 0x7F == 0x7F] = 0
    if format_in(form) == "e4m3":
        return codes
    order = settings_of(form).get("cache_format")
    return oracle.joined_rows(codes, scales, random.normal(ROWS, 64), order)


_QUANTIZED = [(16, "fp8"), slow_on_model(64, "fp8")]
_QUANTIZED += [x for x in OTHER_READERS if format_in(x.values[1]) != "bf16"]


def each_reader_of(*formats):
    cases = [x for x in _QUANTIZED if format_in(getattr(x, "values", x)[1]) in formats]
    return pytest.mark.parametrize(("heads", "form"), cases)


EACH_QUANTIZED = pytest.mark.parametrize(("heads", "form"), _QUANTIZED)


@each_reader_of("fp8", "vllm-ascend")
@pytest.mark.parametrize(
    "magnitudes",
    [[1e-2] * 4, [1e30, 1e-30, 1, 1e-10], [1e-33, 1e25, 1e10, 1e-4]],
    ids=["usual", "far", "others"],
)
def test_any_fp32_scales(device, heads, form, copies, magnitudes):
    """They differ for each group of each row, in sign too. The queries keep the logits small."""
    random, magnitudes = Random(device, 1), torch.tensor(magnitudes, device=device)
    scales = (2 * random.uniform(ROWS, 4) - 1) * magnitudes
    scales[::7, 2] = 0
    q = random.normal(4 * copies, heads, 576)
    q[..., :512] *= 0.01 / magnitudes.repeat_interleave(128)
    indices = random.integers(0, ROWS, 4 * copies, 150)
    Case.of(q, with_every_byte(scales, form), indices, form).check()


@each_reader_of("v4")
def test_any_exponents(device, heads, form, copies):
    """They differ for each group of each row. The queries keep the logits small."""
    random, largest = Random(device, 1), torch.tensor([100, -100, 0, -7, 30, -22, 8], device=device)
    scales = (largest - random.integers(0, 4, ROWS, 7)).double().exp2()
    q = random.normal(4 * copies, heads, 512)
    q[..., :448] *= 0.01 * (-largest).exp2().repeat_interleave(64)
    Case.of(
        q, with_every_byte(scales.float(), form), random.integers(0, ROWS, len(q), 150), form
    ).check()


@EACH_QUANTIZED
@pytest.mark.parametrize("scale", [1, 2.0**-100, 2.0**100])
def test_each_finite_byte_is_read_exactly(device, heads, form, scale):
    """Each query has one key, and with two lists half of those are in the second."""
    options = {"kv_scale": max(min(scale, 2.0**90), 2.0**-90)} if "e4m3" in form else {}
    scales = torch.full((ROWS, 7 if "v4" in form else 4), scale, device=device)
    q = torch.zeros(4, heads, 576, dtype=torch.bfloat16, device=device)
    lists = torch.tensor([[0, -1], [-1, 63], [64, -1], [-1, 101]], device=device)
    case = Case.of(q, rows := with_every_byte(scales, form), lists.int(), form, **options)
    out, _ = case.run()
    keys = oracle.keys_of(rows[:, None], None, lists.amax(1), case.cache_format, case.kv_scale)
    assert torch.equal(fp64(out), keys[:, None, :512].expand_as(out))


@pytest.mark.nan_in_cube
@EACH_QUANTIZED
def test_both_nan_bytes_and_a_nan_scale_give_nan(device, heads, form):
    """A plain row has no scale, so it gets a NaN among its RoPE values."""
    case = with_lists(device, heads, form, [[0, 9, -1], [9, 1, -1], [2, 9, -1], [3, 9, 4]])
    scale = {"fp8": slice(520, 524), "vllm-ascend": slice(648, 652), "v4": 578, "e4m3": 570}
    spoil(case.kv, 0, 17)
    spoil(case.kv, 1, 446 if "v4" in form else 510, 0xFF)
    if "v4" in form:  # as the writer leaves a group that held infinity, but without its NaN
        spoil(case.kv, 2, slice(128, 192), 0)
    spoil(case.kv, 2, scale[format_in(form)], 0xFF)
    out, lse = case.run()
    assert out[:3].isnan().all()
    assert lse[:3].isnan().all()
    assert out[3].isfinite().all()


@pytest.mark.parametrize(("heads", "count"), [(8, 2048), (16, 512), (16, 2051)])
def test_shapes_that_tensor_parallelism_and_draft_tokens_leave(device, heads, count):
    draw(device, by_device(device, 2, 64), heads, count, "fp8", sinks=None).check()
