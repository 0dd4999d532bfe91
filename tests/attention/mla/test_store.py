"""`store_mla_kv` writes exactly the format's bytes, and no others."""

import pytest
import torch

from cann_ops_tilelang import store_mla_kv
from cann_ops_tilelang._cuda import ADA, AMPERE
from cann_ops_tilelang.attention.mla import reference
from tests.attention.mla import oracle
from tests.attention.mla.caches import (
    check_store,
    distinct_slots,
    expected_rows,
    new_cache,
    tokens_of,
    write,
)
from tests.attention.mla.inputs import (
    E4M3_FORMS,
    INT32,
    INT64,
    ROWS,
    V4_FORMS,
    VLLM_ASCEND_FORMS,
    Case,
    Random,
    large,
    not_on_ascend,
    poison,
    same_bits,
    settings_of,
    v4_pages,
)
from tests.levels import slow_on_model
from tests.tensors import strided, transposed, unaligned

BOTH_DTYPES = pytest.mark.parametrize("form", ["strided", "fp8-strided"])
OTHER_FORMS = [*VLLM_ASCEND_FORMS, *map(not_on_ascend, E4M3_FORMS + V4_FORMS)]
WITH_SCALES = pytest.mark.parametrize("form", ["fp8", "vllm-ascend", not_on_ascend("v4")])


@pytest.mark.parametrize("form", ["flat", "paged", "strided", "fp8", "fp8-strided"])
@pytest.mark.parametrize("dtype", [slow_on_model(torch.int32), torch.int64], ids=str)
@pytest.mark.parametrize("count", [0, 1, 5, ROWS, large(8193)])
def test_the_bytes_of_each_form(backend, form, dtype, count):
    rows = (count // ROWS + 1) * ROWS
    slots = distinct_slots(backend.device, count, rows).to(dtype)
    check_store(*tokens_of(backend.device, count), new_cache(backend.device, form, rows), slots)


@pytest.mark.parametrize("form", ["flat", "paged", "strided", "fp8", "fp8-strided"])
def test_ranges_of_consecutive_slots_that_cross_pages(backend, form):
    device = backend.device
    slots = torch.tensor([*range(200, 331), -1, *range(37, 170), 171], device=device)
    check_store(*tokens_of(device, len(slots)), new_cache(device, form, 2 * ROWS), slots)


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_the_bytes_of_the_other_formats(backend, form):
    device = backend.device
    for count in (0, 1, ROWS):
        write(device, form, count)
    slots = [-1, *range(37, 170), ROWS, ROWS - 1, INT64.min, INT64.max, 2**32 + 5, 0]
    write(device, form, 150, torch.tensor(slots, device=device))
    write(device, form, 150, torch.tensor(slots, device=device), rows=0)
    latent, slots = tokens_of(device, 9, form=form)[0], distinct_slots(device, 9)
    check_store(latent, None, new_cache(device, form), slots, **settings_of(form))


@pytest.mark.no_ascend
@pytest.mark.parametrize("page", [2, 4, 6, 64, 254, 256])
@pytest.mark.parametrize(("pages", "layers"), [(1, 1), (3, 1), (3, 4)])
def test_584_bytes_in_pages_of_any_even_size(backend, page, pages, layers):
    device, rows = backend.device, pages * page
    cache = v4_pages(poison(torch.empty(rows, 584, dtype=torch.uint8, device=device)), page, layers)
    slots = distinct_slots(device, rows - 1, rows)
    check_store(*tokens_of(device, rows, form="v4"), cache, slots)


@pytest.mark.no_ascend
def test_where_a_page_of_584_bytes_keeps_each_field(backend):
    """By hand, in case the package and the oracle should share a misreading."""
    device = backend.device
    cache = torch.zeros(2, 4, 584, dtype=torch.uint8, device=device)
    latent = torch.zeros(1, 448, dtype=torch.bfloat16, device=device)
    # The floor comes before the division: 1e-4 / 448 lies between 2^-23 and 2^-22.
    latent[0, ::64] = torch.tensor([0, 448 * 2.0**-22, 450 * 2.0**-22, 448, -450, 1, 2.0**100])
    store_mla_kv(latent, torch.ones_like(latent[:, :64]), cache, torch.tensor([6], device=device))
    expected = torch.zeros(2, 4 * 584, dtype=torch.uint8)
    expected[1, 1152:1600:64] = torch.tensor([0, 0x7E, 0x76, 0x7E, 0xF6, 0x78, 0x78])
    expected[1, 1600:1728] = torch.tensor([0x80, 0x3F]).repeat(64)
    expected[1, 2320:2328] = torch.tensor([105, 105, 106, 127, 128, 119, 219, 0])
    assert torch.equal(cache.flatten(1).cpu(), expected)


@pytest.mark.no_ascend
@pytest.mark.parametrize("kv_scale", [1, 0.0137, 3, 1e-30, 1e30])
def test_plain_values_round_to_the_nearest_and_saturate(backend, kv_scale):
    """Every BF16 value, with the infinities and the NaNs."""
    every = torch.arange(2**16, device=backend.device).short().view(torch.bfloat16)
    slots = torch.arange(128, device=backend.device)
    for width, rope in [(512, None), (576, every.view(128, 512)[:, ::8])]:
        cache = new_cache(backend.device, "e4m3", width=width)
        check_store(every.view(128, 512), rope, cache, slots, kv_scale=kv_scale)


@pytest.mark.parametrize(
    ("form", "dtype", "cache_format"),
    [
        ("fp8", torch.float8_e4m3fn, "fp8_ds_mla"),
        ("fp8", torch.uint8, "fp8_ds_mla"),
        ("paged", torch.bfloat16, "vllm_ascend"),
        ("fp8", torch.uint8, "vllm_ascend"),
        not_on_ascend("v4", torch.float8_e4m3fn, None),
        not_on_ascend("v4", torch.uint8, "fp8_ds_mla"),
    ],
    ids=str,
)
def test_the_name_decides_the_order_of_656_bytes_and_nothing_else(
    backend, form, dtype, cache_format
):
    cache, slots = new_cache(backend.device, form).view(dtype), distinct_slots(backend.device, 9)
    check_store(*tokens_of(backend.device, 9, form=form), cache, slots, cache_format=cache_format)


@BOTH_DTYPES
def test_slots_named_twice_spoil_no_other(backend, form):
    """With the same token for each naming of a slot, any order gives the same bytes."""
    slots = [*range(20, 29), *range(60), *[0] * 9, *range(50, 99), 98]
    latent, rope = (part[slots] for part in tokens_of(backend.device, 99))
    slots = torch.tensor(slots, device=backend.device)
    check_store(latent, rope, new_cache(backend.device, form), slots)


def test_a_list_that_takes_several_launches_on_ascend(backend):
    device = backend.device
    slots = torch.arange(-8150, 100, device=device)
    latent, rope = (part.repeat(33, 1) for part in tokens_of(device, 250))
    check_store(latent, rope, new_cache(device, "paged"), slots)


@pytest.mark.parametrize(("form", "width"), [("fp8", None), ("paged", 576), ("strided", 512)])
def test_without_rope_the_rest_of_a_row_is_zero(backend, form, width):
    cache = new_cache(backend.device, form, width=width)
    check_store(tokens_of(backend.device, 9)[0], None, cache, distinct_slots(backend.device, 9))


@BOTH_DTYPES
@pytest.mark.parametrize("limits", [slow_on_model(INT32), INT64], ids=["int32", "int64"])
def test_slots_outside_the_cache_and_rows_past_the_slots_are_skipped(backend, form, limits):
    device = backend.device
    slots = [-1, 0, ROWS, ROWS - 1, limits.min, limits.max, limits.min + 3, limits.max // 2 + 6, 7]
    slots = torch.tensor(slots, dtype=getattr(torch, limits.dtype), device=device)
    check_store(*tokens_of(device, 20), new_cache(device, form), slots)
    check_store(*tokens_of(device, 20), new_cache(device, form, 0), slots)


@BOTH_DTYPES
@pytest.mark.parametrize("layout", [strided, unaligned, transposed])
@pytest.mark.parametrize("count", [1, 6])
def test_any_layout_of_the_inputs_and_none_is_modified(backend, form, layout, count):
    inputs = *tokens_of(backend.device, count), distinct_slots(backend.device, count)
    latent, rope, slots = map(layout, inputs)
    check_store(latent, rope, new_cache(backend.device, form), slots)
    assert all(map(same_bits, inputs, (latent, rope, slots)))


@pytest.mark.parametrize("form", ["flat", "fp8"])
def test_one_page_pages_of_one_and_pages_that_interleave(backend, form):
    rows = new_cache(backend.device, form).flatten(0, -2)
    width = rows.shape[1]
    for seed, cache in enumerate(
        (
            rows.as_strided((1, ROWS, width), (3, width, 1)),
            rows.as_strided((ROWS, 1, width), (width, 3, 1)),
            rows.view(12, -1, width).transpose(0, 1),
        )
    ):
        check_store(*tokens_of(backend.device, 9, seed), cache, distinct_slots(backend.device, 9))


@BOTH_DTYPES
def test_byte_offsets_past_32_bits(backend, form):
    """Only two pages are ever touched, so on a CPU the rest takes no memory."""
    device = backend.device
    near = new_cache(device, form)[:2, :, 0]
    (_, page, width), apart = near.shape, 2**32 // near.itemsize + 16
    memory = near.new_empty(apart + page * width)
    for strides in [(apart, width, 1), (width, apart // (page - 1) // 16 * 16, 1)]:
        far = memory.as_strided(near.shape, strides).copy_(near)
        tokens, slots = tokens_of(device, 30), torch.arange(2 * page - 30, 2 * page, device=device)
        store_mla_kv(*tokens, far, slots)
        check_store(*tokens, near, slots)
        assert same_bits(far, near)


@pytest.mark.no_ascend
def test_pages_of_584_bytes_past_32_bits(backend):
    device, apart = backend.device, 2**32 + 16
    near = new_cache(device, "v4")[:2]
    far = near.new_empty(apart + near[0].numel()).as_strided(near.shape, (apart, 584, 1))
    tokens, slots = tokens_of(device, 30, form="v4"), torch.arange(50, 80, device=device)
    store_mla_kv(*tokens, far.copy_(near), slots)
    check_store(*tokens, near, slots)
    assert same_bits(far, near)


@pytest.mark.slow_on_model
@pytest.mark.parametrize("form", ["fp8", not_on_ascend("v4")])
def test_every_finite_value_as_a_groups_maximum_and_beside_one(backend, form):
    """That has each scale at its threshold, the floor, and each tie of the rounding."""
    device = backend.device
    every = torch.arange(2**16, device=device).short().view(torch.bfloat16)
    every = every.where(every.isfinite(), 0)
    size, count = (64, 7) if form == "v4" else (128, 4)
    maxima = every.new_zeros(2**15, size)
    maxima[:, 37] = every[: 2**15] * (-1) ** torch.arange(2**15, device=device)
    beside = every.view(-1, size).clone()
    beside[:, 0] = 448
    groups = torch.cat((maxima, every.view(-1, size), beside))
    latent = torch.nn.functional.pad(groups, (0, 0, 0, -len(groups) % (64 * count)))
    latent = latent.view(-1, count * size)
    cache = new_cache(device, form, len(latent))
    check_store(latent, None, cache, torch.arange(len(latent), device=device))


def test_the_floor_comes_after_the_division(backend):
    latent = torch.zeros(1, 512, dtype=torch.bfloat16, device=backend.device)
    latent[0, ::128] = torch.tensor([0, 448 * 2.0**-13, 450 * 2.0**-13, 448])
    cache = new_cache(backend.device, "fp8")
    store_mla_kv(latent, None, cache, torch.tensor([0], device=backend.device))
    assert cache[0, 0, 512:528].view(torch.float32).tolist() == [2.0**-13, 2.0**-13, 2.0**-12, 1]


@WITH_SCALES
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf], ids=str)
def test_a_group_with_nan_or_infinity_reads_as_nan(backend, form, value):
    device, order = backend.device, settings_of(form).get("cache_format")
    (latent, rope), slots = tokens_of(device, 2, form=form), torch.arange(2, device=device)
    clean = oracle.keys_of(oracle.quantized_rows(latent, rope, order)[:, None], None, slots, order)
    latent[1, 200] = value
    cache, on_cpu = new_cache(device, form), new_cache("cpu", form)
    store_mla_kv(latent, rope, cache, slots, cache_format=order)
    reference.store_mla_kv(latent.cpu(), rope.cpu(), on_cpu, slots.cpu(), order, 1.0)
    clean[1, 192 if form == "v4" else 128 : 256] = torch.nan
    keys = oracle.keys_of(cache, None, slots, order)
    torch.testing.assert_close(keys, clean, rtol=0, atol=0, equal_nan=True)
    assert same_bits(cache.cpu(), on_cpu)


@pytest.mark.slow_on_model
@BOTH_DTYPES
def test_the_attention_reads_what_was_written(backend, form):
    random, cache, slots = (
        Random(backend.device),
        new_cache(backend.device, form),
        distinct_slots(backend.device, 90),
    )
    q, keys = random.normal(3, 16, 576), random.normal(90, 576)
    store_mla_kv(*keys.split([512, 64], 1), cache, slots)
    picks = random.integers(0, 90, 3, 70)
    unpaged = Case(q, expected_rows(*keys.split([512, 64], 1), cache), picks)
    oracle.check(unpaged, *Case(q, cache, slots[picks].int()).run())


def test_autograd_does_not_follow_into_the_cache_but_notices_the_write(backend):
    cache, slots = new_cache(backend.device, "paged"), distinct_slots(backend.device, 2)
    latent, rope = (x.detach().requires_grad_() for x in tokens_of(backend.device, 2))
    product = cache[0, 0, :64] * rope
    store_mla_kv(latent, rope, cache, slots)
    assert not cache.requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_the_cpu_takes_tiny_models():
    keys = Random("cpu").normal(5, 11, dtype=torch.float32)
    check_store(keys[:, :8], keys[:, 8:], torch.zeros(4, 3, 11), distinct_slots("cpu", 5, 12))


@pytest.mark.cuda
@pytest.mark.parametrize(("arch", "form"), [(AMPERE, "strided"), (ADA, "fp8-strided")])
def test_the_kernels_for_older_gpus_are_right_on_this_one(device, arch, form, run_as):
    run_as(arch)
    check_store(*tokens_of(device, 70), new_cache(device, form), distinct_slots(device, 70))
