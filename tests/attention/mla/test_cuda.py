"""What sparse MLA promises on a GPU: streams, memory, large caches and no new kernels."""

import pytest
import torch

from cann_ops_tilelang import store_mla_kv
from cann_ops_tilelang._cuda import ADA, AMPERE
from cann_ops_tilelang.attention.mla.cuda import plan
from tests.attention.mla import oracle, test_hard_inputs, test_store
from tests.attention.mla.caches import (
    distinct_slots,
    expected_rows,
    new_cache,
    tokens_of,
    write,
)
from tests.attention.mla.inputs import ROWS, SCALE, Case, Random, draw, same_bits
from tests.levels import up_to_level

pytestmark = pytest.mark.cuda

MIB = 2**20


@pytest.mark.parametrize(("heads", "form"), [(16, "fp8"), (64, "flat")])
def test_calls_queue_on_the_current_stream_and_do_not_wait(device, heads, form):
    cases = [draw(device, tokens, heads, 1100, form) for tokens in (2, 140)]
    grad_outs, late = [case.grad_out() for case in cases], [case.q.clone() for case in cases]
    cache, slots = new_cache(device, form), distinct_slots(device, 9)
    latent, rope = tokens_of(device, 9)
    late_slots = torch.full_like(slots, -1)

    def run():
        store_mla_kv(latent, rope, cache, late_slots)
        results = []
        for case, q, grad_out in zip(cases, late, grad_outs, strict=True):
            results.append(case.but(q=q.copy_(case.q)).with_gradients(grad_out))
            q.zero_()
        return results

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run()
        torch.cuda._sleep(10**9)
        late_slots.copy_(slots)
        results = run()
        assert not torch.cuda.current_stream().query()
        assert same_bits(oracle.rows_of(cache, slots), expected_rows(latent, rope, cache))
        for case, grad_out, (out, lse, grads) in zip(cases, grad_outs, results, strict=True):
            oracle.check(case, out, lse, grad_out, grads)


@pytest.mark.parametrize(
    ("heads", "forms"),
    [
        (16, ["fp8", "fp8-strided"]),
        (64, ["paged", "flat", "strided"]),
        (16, ["v4+extra", "v4-strided+extra"]),
        (64, ["paged+extra", "strided+extra"]),
    ],
)
def test_new_lengths_page_sizes_and_strides_compile_nothing(device, heads, forms, forbid_loading):
    draw(device, 0, heads, 0, forms[0]).check()
    write(device, forms[0], 0)
    forbid_loading()
    for form in forms:
        for tokens, count in [(1, 8192), (40, 70), (300, 513)]:
            draw(device, tokens, heads, count, form).check()
            write(device, form, tokens, rows=2 * ROWS)


@pytest.mark.parametrize(
    ("tokens", "heads", "count"),
    up_to_level([(4200, 8, 8192)], [(66_000, 2, 40)], [(4200, 96, 8192)]),
)
def test_a_backward_pass_of_several_chunks(device, tokens, heads, count):
    assert plan.backward(tokens, heads, count).chunk < tokens
    draw(device, tokens, heads, count, rows=4 * ROWS).check()


@pytest.mark.parametrize(
    ("dtype", "width", "pages"),
    [(torch.uint8, 656, 52_000), (torch.bfloat16, 576, 59_000)],
    ids=["fp8", "bf16"],
)
def test_a_cache_of_more_than_2_to_the_31_elements(device, dtype, width, pages):
    cache, random = torch.empty(pages, 64, width, dtype=dtype, device=device), Random(device)
    boundaries = 0, 2**30 // width - 20, 2**31 // width - 20, pages * 64 - 40
    slots = torch.cat([torch.arange(first, first + 40, device=device) for first in boundaries])
    latent, rope = random.normal(len(slots), 576).split([512, 64], 1)
    written = expected_rows(latent, rope, cache)
    for view in (cache, cache.view(1, -1, width), cache.view(-1, width)):
        cache.view(-1, width)[slots] = 0
        store_mla_kv(latent, rope, view, slots.int())
        assert same_bits(oracle.rows_of(cache, slots), written)
        for tokens, heads in [(2, 16), (140, 64)]:
            q, picks = random.normal(tokens, heads, 576), random.integers(0, 160, tokens, 200)
            oracle.check(Case(q, written, picks), *Case(q, view, slots[picks].int()).run())


@pytest.mark.parametrize("rows", up_to_level([10**6], [], [3_800_000]))
def test_a_gradient_past_2_to_the_31_bytes_or_elements(device, rows):
    random = Random(device)
    kv = torch.empty(rows, 576, dtype=torch.bfloat16, device=device)
    kv[-ROWS:] = random.normal(ROWS, 576)
    indices = len(kv) - 1 - random.integers(0, ROWS, 5, 200)
    Case(random.normal(5, 16, 576), kv, indices).check()


@pytest.mark.parametrize(
    ("tokens", "heads"),
    up_to_level([(4096, 16)], [(32_768, 128)], [(131_072, 16), (131_072, 64), (262_200, 16)]),
)
def test_workspace_stays_under_256_mib(device, tokens, heads):
    """Beside the results, their statistics, and an FP32 gradient of the keys.

    Where `tokens * heads` reaches 2**22, `q` and its gradient have more than 2**31 elements.
    """
    q = torch.randn(tokens, heads, 576, dtype=torch.bfloat16, device=device)
    kv = torch.randn(32_768, 576, dtype=torch.bfloat16, device=device)
    indices = torch.randint(len(kv), (tokens, 2048), dtype=torch.int32, device=device)
    grad_out = torch.randn(tokens, heads, 512, dtype=torch.bfloat16, device=device)
    case = Case(q.requires_grad_(), kv.requires_grad_(), indices, SCALE)

    def measured(function):
        torch.cuda.reset_peak_memory_stats()
        results = function()
        return results, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    (out, lse), workspace = measured(case.run)
    assert workspace < 256 * MIB
    (grad_q, _), workspace = measured(
        lambda: torch.autograd.grad(out, (q, kv), grad_out, retain_graph=True)
    )
    assert workspace < 256 * MIB + 4 * kv.numel()

    rows = torch.linspace(0, tokens - 1, 4, device=device).long()
    some = case.but(q=q[rows], indices=indices[rows])
    oracle.check(some, out[rows], lse[rows], grad_out[rows], {"q": grad_q[rows]})


@pytest.mark.parametrize(
    ("arch", "heads", "form"),
    up_to_level(
        [(ADA, 16, "fp8")],
        [],
        [
            (ADA, 64, "fp8"),
            (ADA, 128, "split"),
            (AMPERE, 8, "strided"),
            (AMPERE, 40, "flat"),
            (ADA, 40, "v4+extra"),
            (AMPERE, 40, "paged+extra"),
        ],
    ),
)
def test_the_kernels_for_older_gpus_are_right_on_this_one(device, arch, heads, form, run_as):
    run_as(arch)
    for tokens in (2, 70):
        draw(device, tokens, heads, 700, form).check()


@pytest.mark.parametrize(
    ("arch", "heads", "form"),
    up_to_level(
        [(AMPERE, 40, "fp8")],
        [],
        [("sm_86", 16, "fp8"), (AMPERE, 40, "v4+extra"), ("sm_86", 16, "e4m3")],
    ),
)
def test_ampere_reads_an_fp8_cache(device, arch, heads, form, run_as):
    run_as(arch)
    for tokens in (2, 70):
        draw(device, tokens, heads, 700, form).check()
    for scale in (1, 2.0**-100, 2.0**100):
        test_hard_inputs.test_each_finite_byte_is_read_exactly(device, heads, form, scale)
    test_hard_inputs.test_both_nan_bytes_and_a_nan_scale_give_nan(device, heads, form)


@pytest.mark.parametrize("form", up_to_level(["fp8"], [], ["v4"]))
def test_ampere_writes_an_fp8_cache(backend, form, run_as):
    run_as(AMPERE)
    test_store.test_every_finite_value_as_a_groups_maximum_and_beside_one(backend, form)
    for value in (torch.nan, -torch.nan, torch.inf, -torch.inf):
        test_store.test_a_group_with_nan_or_infinity_reads_as_nan(backend, form, value)
