"""`sparse_mla` and its gradients against FP64."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang import sparse_mla
from tests.attention.mla import oracle
from tests.attention.mla.inputs import (
    BF16_FORMS,
    E4M3_FORMS,
    EACH_KERNEL,
    EACH_READER,
    FP8_FORMS,
    OTHER_READERS,
    ROWS,
    V4_FORMS,
    VLLM_ASCEND_FORMS,
    Case,
    Random,
    by_device,
    draw,
    large,
    poison,
    ragged,
    same_bits,
)
from tests.backends import fp64
from tests.levels import slow_on_cpu, slow_on_model, up_to_level
from tests.tensors import strided, transposed, unaligned

BOTH_DTYPES = pytest.mark.parametrize("form", ["paged", "fp8"])


@pytest.mark.parametrize("heads", [8, slow_on_cpu(64)])
@pytest.mark.parametrize("form", BF16_FORMS + FP8_FORMS)
def test_each_form_of_the_keys(device, form, heads):
    draw(device, by_device(device, 5, 70), heads, 200, form).check()


@pytest.mark.parametrize(("heads", "form"), OTHER_READERS)
@pytest.mark.parametrize("tokens", [5, large(140)])
def test_the_other_formats_and_two_lists(device, heads, form, tokens):
    draw(device, tokens, heads, by_device(device, 200, 1100), form).check()


@pytest.mark.parametrize("extra", ["", "+extra"])
@pytest.mark.parametrize("form", ["flat", *FP8_FORMS, *VLLM_ASCEND_FORMS, *E4M3_FORMS, *V4_FORMS])
def test_the_cpu_reads_every_format_with_and_without_rope(form, extra):
    for dim in (512, 576):
        draw("cpu", 5, 4, 70, form + extra, dim=dim).check()


@pytest.mark.no_ascend
@pytest.mark.parametrize("heads", up_to_level([16], [], [64]))
def test_plain_rows_without_rope(device, heads):
    """They may end after 512 values, or have 64 more that are not read."""
    draw(device, 5, heads, 100, "e4m3", dim=512).check()
    case = draw(device, 5, heads, 100, "e4m3")
    poison(case.kv[..., 512:])
    case.but(q=case.q[..., :512]).check()


def test_656_bytes_may_come_as_float8_if_their_order_is_named(device):
    case = draw(device, 5, 16, 100, "fp8")
    named = case.but(kv=case.kv.view(torch.float8_e4m3fn), cache_format="fp8_ds_mla")
    assert all(map(same_bits, named.run(), case.run()))


@BOTH_DTYPES
@pytest.mark.parametrize("heads", [1, 8, 16, *map(slow_on_model, [20, 32, 40, 64, 96, 128])])
@pytest.mark.parametrize("tokens", [3, large(150)])
def test_any_number_of_heads(device, form, heads, tokens):
    draw(device, tokens, heads, by_device(device, 70, 330), form, sinks=None).check()


@BOTH_DTYPES
@pytest.mark.parametrize("count", [0, 1, 63, 64, 65, 512, 2051, slow_on_cpu(8192)])
@pytest.mark.parametrize(
    ("tokens", "heads"), [(3, 8), large(3, 128), large(140, 16), large(140, 64)]
)
def test_any_length_of_the_lists(device, form, count, tokens, heads):
    draw(device, tokens, heads, count, form, rows=by_device(device, 4, 22) * ROWS).check()


@pytest.mark.large
@EACH_KERNEL
@pytest.mark.parametrize("tokens", [1, 2, 5, 33, 70, 131, 133, 300, 1000])
def test_any_number_of_queries(device, heads, form, tokens):
    """Few queries share their lists among SMs, and many take turns on them."""
    draw(device, tokens, heads, 1100, form, rows=8 * ROWS, seed=tokens).check()


def test_the_cpu_takes_many_queries_in_chunks():
    draw("cpu", 40, 2, 300).check()


@pytest.mark.slow_on_model
@pytest.mark.parametrize(
    ("heads", "form"), [(16, "paged"), (16, "fp8"), slow_on_cpu(64, "strided")]
)
def test_without_rope(device, heads, form):
    for tokens in by_device(device, [3], [3, 150]):
        draw(device, tokens, heads, 200, form, dim=512).check()


@pytest.mark.slow_on_model
@pytest.mark.parametrize("form", ["flat", "fp8"])
def test_queries_without_rope_do_not_read_that_part_of_a_row(device, form):
    case = draw(device, 5, 16, 100, form)
    poison(case.kv[..., -128 // case.kv.itemsize :])
    case.but(q=case.q[..., :512]).check()


@BOTH_DTYPES
@pytest.mark.parametrize(("tokens", "rows"), [(0, ROWS), (3, 0), (0, 0)])
def test_no_queries_or_no_keys(device, form, tokens, rows):
    out, lse, grads = draw(device, tokens, 16, 70, form, rows=rows).check()
    assert not any(x.any() for x in (out, *grads.values()))
    assert (lse == -torch.inf).all()


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (7, 1), (7, 1, 1)], ids=str)
def test_the_stride_of_an_axis_of_size_1_does_not_matter(device, shape):
    case = draw(device, 3, 8, 9, rows=shape[0] * shape[1])
    strides = [576 if size > 1 else 5 for size in shape]
    case.but(kv=case.kv.as_strided((*shape, 576), (*strides, 1))).check()


@EACH_KERNEL
@pytest.mark.parametrize("tokens", [3, large(140)])
def test_queries_in_two_parts_give_the_bits_of_the_joined_ones(device, heads, form, tokens):
    joined = draw(device, tokens, heads, by_device(device, 40, 300), form)
    case = joined.with_q_rope()
    *results, grads = case.check()
    *expected, joined_grads = joined.with_gradients(case.grad_out())
    assert all(map(same_bits, results, expected))
    assert all(map(same_bits, case.run(out=torch.empty_like(results[0])), expected))
    if grads:
        assert same_bits(torch.cat((grads["q"], grads["q_rope"]), 2), joined_grads["q"])


def test_kv_and_rope_may_be_slices_of_one_tensor(device):
    case = draw(device, 4, 8, 70, "paged")
    case.but(kv=case.kv[..., :512], rope=case.kv[..., 512:]).check()


@EACH_READER
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_offsets_are_added_to_indices_that_are_not_negative(device, heads, form, dtype):
    random = Random(device)
    q, keys = random.normal(6, heads, 576), random.normal(2 * ROWS, 576)
    offsets = torch.tensor([0, 100, 250, -60, 2 * ROWS, 7], dtype=dtype, device=device)
    indices = random.integers(-20, ROWS, 6, 90)
    Case.of(q, keys, indices, form, offsets=offsets).check()


@EACH_READER
@pytest.mark.parametrize("tokens", [5, large(140)])
def test_infinite_sinks(device, heads, form, tokens):
    case = draw(device, tokens, heads, by_device(device, 40, 300), form)
    case.sinks[:4] = torch.tensor([-torch.inf, torch.inf, 3e38, -3e38])
    out, lse, _ = case.check()
    plain, plain_lse = case.but(sinks=None).run()
    assert not out[:, 1:3].any()
    assert torch.equal(out[:, 0], plain[:, 0])
    assert torch.equal(lse, plain_lse)


@EACH_KERNEL
def test_partial_results_merge_by_their_lse(device, heads, form):
    case = draw(device, 5, heads, 150, form)
    parts = [case.but(indices=part, sinks=None).run() for part in case.indices.split(64, 1)]
    outs, lses = (fp64(torch.stack(each)) for each in zip(*parts, strict=True))
    lse = lses.logsumexp(0)
    shares = (lses - lse.logaddexp(fp64(case.sinks))).exp()[..., None]

    _, expected = oracle.expect(case)
    expected["lse"].check("lse", lse)
    value, variance = expected["out"]
    roundings = (oracle.ROUNDOFF[torch.bfloat16] * shares * outs).square().sum(0)
    oracle.Expected(value, variance + roundings).check("out", (shares * outs).sum(0))


@EACH_KERNEL
@pytest.mark.parametrize("tokens", [3, large(300)])
def test_the_same_bits_twice(device, heads, form, tokens):
    case = draw(device, tokens, heads, by_device(device, 70, 1100), form)
    runs = [case.with_gradients(case.grad_out(), names=("q", "sinks")) for _ in range(2)]
    first, second = ([out, lse, *grads.values()] for out, lse, grads in runs)
    assert all(map(same_bits, first, second))


@pytest.mark.parametrize("layout", [strided, unaligned, transposed])
@pytest.mark.parametrize("form", ["split-strided", "fp8-strided"])
def test_any_layout_of_the_other_inputs_and_none_is_modified(device, form, layout):
    case = draw(device, 4, 8, 70, form, offsets=torch.arange(4, device=device))
    case = case.with_q_rope().but(indices=case.indices[:, None])
    others = "q", "q_rope", "indices", "offsets", "sinks"
    case = case.but(**{name: layout(getattr(case, name)) for name in others})
    grad_out = layout(case.grad_out())
    inputs = [grad_out, *case.tensors().values()]
    before = [x.clone() for x in inputs]
    out, lse, grads = case.with_gradients(grad_out)
    assert all(map(same_bits, inputs, before))
    assert out.is_contiguous()
    oracle.check(case, out, lse, grad_out if grads else None, grads)


@pytest.mark.parametrize(
    ("heads", "form"),
    [(1, "flat"), slow_on_model(20, "fp8"), (40, "paged"), slow_on_model(96, "fp8")],
)
@pytest.mark.parametrize("tokens", [5, large(140)])
def test_out_may_be_part_of_a_buffer(device, heads, form, tokens):
    case = draw(device, tokens, heads, by_device(device, 40, 300), form)
    buffer = case.q.new_full((tokens + 3, heads, 512), torch.nan)
    given = buffer[1:-2]
    out, lse = case.run(out=given)
    assert out is given is sparse_mla(**case.arguments(), out=given)
    assert buffer[[0, -2, -1]].isnan().all()
    assert all(map(same_bits, (out, lse), case.run()))


def test_the_op_returns_the_lse(device):
    case = draw(device, 4, 8, 70, "split")
    case.q.requires_grad_()
    out, lse = torch.ops.cann_ops_tilelang.sparse_mla(**case.arguments())
    assert (out.requires_grad, lse.requires_grad) == (True, True)
    assert same_bits(out, sparse_mla(**case.arguments()))
    oracle.check(case, out.detach(), lse.detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("dim", "value_dim", "latent"), [(7, 5, None), (24, 16, 16), (9, 9, 4)])
def test_the_cpu_takes_tiny_models_in_any_layout(dtype, dim, value_dim, latent):
    random = Random("cpu")
    q, kv = random.normal(9, 3, dim, dtype=dtype), transposed(random.normal(5, 4, dim, dtype=dtype))
    kv, rope = (kv, None) if latent is None else kv.tensor_split([latent], 2)
    indices, sinks = ragged(random.integers(0, 20, 9, 6), random), torch.zeros(3)
    case = Case(q, kv, indices, 0.3, rope, sinks=sinks, value_dim=value_dim)
    case.check()
    case.with_q_rope(latent=3).check()


def test_the_cpu_takes_fp32_queries_on_a_quantised_cache():
    case = draw("cpu", 3, 4, 70, "fp8")
    case.but(q=case.q.float() / 3).check()


@pytest.mark.slow_on_model
@settings(max_examples=up_to_level([5], [15], [150])[-1])
@given(data=st.data())
def test_random_calls(device, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    tokens = data.draw(st.integers(1, by_device(device, 6, 280)))
    heads, count = data.draw(st.integers(1, 128)), data.draw(st.integers(0, 300))
    random = Random(device, data.draw(st.integers(0, 2**16)))
    q, keys = random.normal(tokens, heads, 576), random.normal(ROWS, 576)
    indices = ragged(random.integers(-9, ROWS + 9, tokens, count), random)
    options = {
        "softmax_scale": pick(0.04, 0.135, 1e-3),
        "offsets": pick(None, random.integers(-50, 50, tokens)),
        "sinks": pick(None, 4 * random.normal(heads, dtype=torch.float32)),
    }
    Case.of(q, keys, indices, pick(*BF16_FORMS, *FP8_FORMS), **options).check()
