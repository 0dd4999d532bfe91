"""Calls of `sparse_mla`, with the keys in each form that it takes.

A *form* is a cache's format and layout. With "+extra" after it, each list is cut in two, and its
second half names the rows of a second cache, in other slots and in another layout.
"""

import dataclasses
import math
from dataclasses import dataclass

import pytest
import torch

from cann_ops_tilelang import sparse_mla
from tests.attention.mla import oracle
from tests.backends import on_mock_npu
from tests.levels import slow_on_model, up_to_level

SCALE = 576**-0.5
INT32, INT64 = torch.iinfo(torch.int32), torch.iinfo(torch.int64)

BF16_FORMS = ["flat", "paged", "strided", "split", "split-strided"]
FP8_FORMS = ["fp8", "fp8-strided"]
VLLM_ASCEND_FORMS = ["vllm-ascend", "vllm-ascend-strided"]
E4M3_FORMS = ["e4m3", "e4m3-strided"]
V4_FORMS = ["v4", "v4-strided"]
DIFFERENTIABLE = "q", "q_rope", "kv", "rope", "extra_kv", "sinks"
# Whole pages of each form hold any multiple of this many rows.
ROWS = 192


def not_on_ascend(*values):
    return pytest.param(*values, marks=pytest.mark.no_ascend)


# One setting of each kernel: for few heads and for many, and for either dtype of the keys.
_KERNELS = [slow_on_model(8, "paged"), (16, "fp8"), slow_on_model(64, "fp8"), (128, "flat")]
EACH_KERNEL = pytest.mark.parametrize(("heads", "form"), _KERNELS)
# The other formats, and two lists. Each takes kernels of its own, so most wait for level 2.
OTHER_READERS = up_to_level(
    [
        not_on_ascend(16, "v4+extra"),
        pytest.param(64, "paged+extra"),
        pytest.param(64, "vllm-ascend"),
    ],
    [
        not_on_ascend(8, "v4-strided+extra"),
        not_on_ascend(64, "v4-strided+extra"),
        not_on_ascend(16, "e4m3"),
    ],
    [
        not_on_ascend(8, "v4-strided"),
        not_on_ascend(128, "v4"),
        pytest.param(8, "strided+extra"),
        pytest.param(16, "fp8+extra"),
        not_on_ascend(64, "e4m3-strided+extra"),
        pytest.param(16, "vllm-ascend-strided"),
    ],
)
EACH_READER = pytest.mark.parametrize(("heads", "form"), _KERNELS + OTHER_READERS)


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


def by_device(device, on_cpu, on_gpu):
    return on_cpu if device == "cpu" or on_mock_npu() else on_gpu


def poison(tensor):
    """Bytes that are NaN in every dtype."""
    tensor.view(torch.uint8).fill_(0xFF)
    return tensor


def with_gaps(rows, page, gap):
    """Pages whose rows are `gap` vectors apart, with a row more between them, and a size 1 axis."""
    vector, width = 16 // rows.itemsize, rows.shape[1]
    buffer = poison(rows.new_empty(len(rows) // page, page + 1, 1, width + gap * vector))
    return buffer[:, 1:, :, vector : vector + width].copy_(rows.view(-1, page, 1, width))


def v4_pages(rows, page, layers=1):
    """With more layers, pages are padded to a multiple of 576 bytes and interleave, as in vLLM."""
    padded = page * 584 if layers == 1 else -(-page * 584 // 576) * 576
    buffer = poison(rows.new_empty(len(rows) // page, layers, padded))
    cache = buffer[:, -1, : page * 584].unflatten(1, (page, 584))
    return oracle.put_rows(cache, torch.arange(len(rows), device=rows.device), rows)


def format_in(form):
    """One of "bf16", "fp8", "vllm-ascend", "e4m3" and "v4"."""
    name = form.removesuffix("+extra").removesuffix("-strided")
    return "bf16" if name in BF16_FORMS else name


def lay_out(rows, form):
    """`kv` and `rope`. Quantised `rows` are uint8."""
    name, is_strided = format_in(form), form.endswith("strided")
    if form == "flat":
        return rows, None
    if form.startswith("split"):
        latent, rope = (part.contiguous() for part in rows.split([512, 64], 1))
        return (with_gaps(latent, 3, 2), with_gaps(rope, 3, 5)) if is_strided else (latent, rope)
    if name == "v4":
        return v4_pages(rows, 2, layers=3)[:, :, None] if is_strided else v4_pages(rows, 64), None
    pages = with_gaps(rows, 48, 1) if is_strided else rows.view(-1, 64, rows.shape[1])
    return pages.view(oracle.FP8) if name in ("vllm-ascend", "e4m3") else pages, None


def other_layout(form):
    if format_in(form) == "bf16":
        return "paged" if form == "strided" else "strided"
    return form.removesuffix("-strided") if form.endswith("strided") else f"{form}-strided"


def settings_of(form, kv_scale=0.0137):
    """The arguments that a cache in that form needs beside it."""
    named = {"vllm-ascend": {"cache_format": "vllm_ascend"}, "e4m3": {"kv_scale": kv_scale}}
    return named.get(format_in(form), {})


def stored(keys, form, cache_format=None, kv_scale=1.0):
    """The rows of whole keys."""
    if format_in(form) == "bf16":
        return keys
    if format_in(form) == "e4m3":
        return oracle.plain_rows(keys, kv_scale)
    latent, rope = keys.tensor_split([448 if format_in(form) == "v4" else 512], 1)
    return oracle.quantized_rows(latent, rope if rope.shape[1] else None, cache_format)


class Random:
    def __init__(self, device, seed=0):
        self.device, self.generator = device, torch.Generator(device).manual_seed(seed)

    def normal(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=self.generator, device=self.device).to(dtype)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator, device=self.device)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator, device=self.device).int()


@dataclass
class Case:
    q: torch.Tensor
    kv: torch.Tensor
    indices: torch.Tensor
    softmax_scale: float = SCALE
    rope: torch.Tensor | None = None
    offsets: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    q_rope: torch.Tensor | None = None
    extra_kv: torch.Tensor | None = None
    extra_indices: torch.Tensor | None = None
    value_dim: int = 512
    cache_format: str | None = None
    kv_scale: float = 1.0
    # Whether every sum of products in a score is exact in FP32.
    exact_scores: bool = False

    @classmethod
    def of(cls, q, keys, indices, form, **options):
        """Rows that no query lists hold NaN. `keys` may be quantised rows already.

        A "v4" form takes the last 512 columns of the queries and the keys.
        """
        form, has_extra, _ = form.partition("+extra")
        defaults = settings_of(form)
        if "kv_scale" in defaults and options.get("exact_scores"):
            largest = max(keys.abs().max().item(), 448)
            defaults["kv_scale"] = 2.0 ** math.ceil(math.log2(largest / 448))
        case = cls(q, keys, indices, **defaults | options)
        if format_in(form) == "v4":
            case.q = q[..., -512:].contiguous()
        if keys.dtype != torch.uint8:
            keys = keys[:, -512:] if format_in(form) == "v4" else keys
            case.kv = stored(keys, form, case.cache_format, case.kv_scale)
        if has_extra:
            case._move_half_to_extra()

        slots, count = oracle.slots_of(case), len(case.kv)
        whole = torch.cat((case.kv, case.extra_kv)) if has_extra else case.kv
        listed, rows = slots[slots >= 0].unique(), poison(torch.empty_like(whole))
        rows[listed] = whole[listed]
        if has_extra:
            case.extra_kv, _ = lay_out(rows[count:].clone(), other_layout(form))
        case.kv, case.rope = lay_out(rows[:count].clone() if has_extra else rows, form)
        return case

    def _move_half_to_extra(self):
        """The second cache is larger, and has each key `ROWS` slots later."""
        half, end = (self.indices.shape[1] + 1) // 2, len(self.kv) + ROWS
        slots, indices = oracle.slots_of(self)[:, half:].to(self.q.device), self.indices[:, half:]
        skipped = indices.where((indices < 0) | (indices >= end), end)
        self.extra_indices = (slots + ROWS).where(slots >= 0, skipped).int()
        self.extra_kv = torch.cat((self.kv.new_zeros(ROWS, self.kv.shape[1]), self.kv))
        self.indices = self.indices[:, :half].contiguous()

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def with_q_rope(self, latent=512):
        """The queries as vLLM has them: a transposed result of `bmm`, and a slice."""
        q = self.q[..., :latent].transpose(0, 1).contiguous().transpose(0, 1)
        wider = torch.cat((poison(self.q.new_empty(*q.shape[:2], 136)), self.q[..., latent:]), 2)
        return self.but(q=q, q_rope=wider[..., 136:])

    def arguments(self):
        return {name: value for name, value in vars(self).items() if name != "exact_scores"}

    def tensors(self):
        return {name: x for name, x in vars(self).items() if isinstance(x, torch.Tensor)}

    def run(self, function=sparse_mla, **options):
        return function(**self.arguments(), return_lse=True, **options)

    def grad_out(self):
        shape = *self.q.shape[:2], self.value_dim
        return Random(self.q.device, 99).normal(*shape, dtype=self.q.dtype)

    def with_gradients(self, grad_out, function=sparse_mla, names=DIFFERENTIABLE):
        """The output, the log-sum-exp, and the gradients by name, if there are any."""
        if oracle.is_quantized(self.kv):
            return *self.run(function), {}
        leaves = {n: x.detach().requires_grad_() for n, x in self.tensors().items() if n in names}
        out, lse = self.but(**leaves).run(function)
        grads = torch.autograd.grad(out, list(leaves.values()), grad_out)
        return out.detach(), lse.detach(), dict(zip(leaves, grads, strict=True))

    def check(self, **options):
        """Both passes. Returns what `with_gradients` does."""
        grad_out = self.grad_out()
        out, lse, grads = self.with_gradients(grad_out, **options)
        oracle.check(self, out, lse, grad_out if grads else None, grads)
        return out, lse, grads


def ragged(indices, random):
    """In turn: a full list, a short one, one with holes, and every so often an empty one."""
    (tokens, count), device = indices.shape, indices.device
    token, place = torch.arange(tokens, device=device)[:, None], torch.arange(count, device=device)
    ends = (token % 3 == 1) & (place >= random.uniform(tokens, 1) ** 2 * count)
    holes = (token % 3 == 2) & (random.uniform(tokens, count) < 0.4)
    return indices.masked_fill(ends | holes | (token % 11 == 4), -1)


def draw(device, tokens, heads, count, form="flat", *, dim=576, rows=2 * ROWS, seed=0, **options):
    """Ragged lists of `count` random rows, and sinks that take about half of a full list."""
    random = Random(device, seed)
    q, keys = random.normal(tokens, heads, dim), random.normal(rows, dim)
    indices = ragged(random.integers(0, max(rows, 1), tokens, count), random)
    sinks = random.normal(heads, dtype=torch.float32) + torch.tensor(count + 1.0).log().item()
    return Case.of(q, keys, indices, form, **{"sinks": sinks} | options)


def same_bits(first, second):
    integer = getattr(torch, f"int{8 * first.itemsize}")
    return torch.equal(first.detach().view(integer), second.detach().view(integer))
