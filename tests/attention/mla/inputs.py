"""Calls of `sparse_mla`, with the keys in each form that it takes."""

import dataclasses
from dataclasses import dataclass

import pytest
import torch

from cann_ops_tilelang import sparse_mla
from tests.attention.mla import oracle
from tests.backends import on_mock_npu
from tests.levels import slow_on_model

SCALE = 576**-0.5
INT32, INT64 = torch.iinfo(torch.int32), torch.iinfo(torch.int64)

BF16_FORMS = ["flat", "paged", "strided", "split", "split-strided"]
FP8_FORMS = ["fp8", "fp8-strided"]
DIFFERENTIABLE = "q", "q_rope", "kv", "rope", "sinks"
# Whole pages of each form hold any multiple of this many rows.
ROWS = 192

# One setting of each kernel: for few heads and for many, and for either dtype of the keys.
EACH_KERNEL = pytest.mark.parametrize(
    ("heads", "form"),
    [slow_on_model(8, "paged"), (16, "fp8"), slow_on_model(64, "fp8"), (128, "flat")],
)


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


def lay_out(rows, form):
    """`kv` and `rope`."""
    if form == "flat":
        return rows, None
    if form in ("paged", "fp8"):
        return rows.view(-1, 64, rows.shape[1]), None
    if form in ("strided", "fp8-strided"):
        return with_gaps(rows, 48, 1), None
    latent, rope = (part.contiguous() for part in rows.split([512, 64], 1))
    return (latent, rope) if form == "split" else (with_gaps(latent, 3, 2), with_gaps(rope, 3, 5))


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
        """Rows that no query lists hold NaN. `keys` may be quantised rows already."""
        if form in FP8_FORMS and keys.dtype != torch.uint8:
            keys = oracle.quantized_rows(keys[:, :512], keys[:, 512:] if q.shape[2] > 512 else None)
        case = cls(q, keys, indices, **options)
        slots, rows = oracle.slots_of(case), poison(torch.empty_like(keys))
        listed = slots[slots >= 0].unique()
        rows[listed] = keys[listed]
        case.kv, case.rope = lay_out(rows, form)
        return case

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
        if self.kv.dtype == torch.uint8:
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
