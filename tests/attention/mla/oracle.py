"""Sparse MLA in FP64, with the error that rounding may cause in each result.

It is dense attention to all the rows that any query lists, each weighted by how often this query
lists it. Beside each result goes its *noise*: the root sum of squares of what each rounding could
do at worst. A kernel rounds P, dS, dequantised keys and its results to BF16, and sums in FP32.
An NPU has no FP64, so what is expected of it is on the CPU.
"""

from typing import NamedTuple

import torch

from tests.backends import fp64

FP8 = torch.float8_e4m3fn
ROUNDOFF = {torch.bfloat16: 2.0**-8, torch.float32: 2.0**-21}

# FP32 may flush what is smaller.
_UNDERFLOW = 1e-35
_CHUNK_SCORES = 2**23


class Expected(NamedTuple):
    value: torch.Tensor
    variance: torch.Tensor

    def check(self, name, got):
        """A typical rounding is 0.43 of the worst. So a row stays within its noise, and an element
        within four times that, which is nine standard deviations."""
        assert got.shape == self.value.shape, name
        if not got.numel():
            return
        got = fp64(got)
        error = (got - self.value).where(got != self.value, 0)
        ratio = error.abs() / (self.variance.sqrt() + _UNDERFLOW)
        for excess in (ratio / 4, ratio.square().mean(-1).sqrt()):
            if not (excess <= 1).all():
                worst = torch.unravel_index(excess.nan_to_num(torch.inf).argmax(), excess.shape)
                raise AssertionError(
                    f"{name}{[int(i) for i in worst]} is off by {excess[worst]:.3g} tolerances, "
                    f"and {int((~(excess <= 1)).sum())} of {excess.numel()} by more than one"
                )


def quantized_rows(latent, rope, order="fp8_ds_mla"):
    """The 656 bytes of each token, or its 584 if `latent` has 448 columns."""
    if latent.shape[1] == 448:
        groups = fp64(latent).unflatten(1, (7, 64))
        least = groups.abs().amax(2).clamp(min=1e-4) / 448
    else:
        groups = fp64(latent).unflatten(1, (4, 128))
        least = (groups.abs().amax(2) / 448).clamp(min=1e-4)
    powers = _powers_of_two(least.device)
    scales = powers[torch.searchsorted(powers, least)]
    values = (groups / scales[..., None]).float().to(FP8).flatten(1)
    return joined_rows(values.to(latent.device), scales.float().to(latent.device), rope, order)


def _powers_of_two(device):
    """Entry e is 2^(e - 127)."""
    return torch.tensor([2.0 ** (e - 127) for e in range(255)], dtype=torch.float64, device=device)


def joined_rows(values, scales, rope, order="fp8_ds_mla"):
    rope = values.new_zeros(len(values), 64, dtype=torch.bfloat16) if rope is None else rope
    if values.shape[1] == 448:
        exponents = torch.searchsorted(_powers_of_two(values.device), scales.double().contiguous())
        parts = values, rope.bfloat16(), torch.nn.functional.pad(exponents, (0, 1)).byte()
    elif order == "vllm_ascend":
        parts = values, rope.bfloat16(), scales.float()
    else:
        parts = values, scales.float(), rope.bfloat16()
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], 1)


def plain_rows(keys, kv_scale):
    """The bytes of the nearest E4M3 values, with ties to even, of the quotients in FP32."""
    divisor = torch.tensor(kv_scale, dtype=torch.float32).item()
    quotients = (fp64(keys) / fp64(keys).new_full((1,), divisor)).float()
    codes = torch.arange(127, device=quotients.device)
    finite = codes.byte().view(FP8).float()
    ties = (finite[:-1] + finite[1:]) / 2
    down, up = (torch.bucketize(quotients.abs(), ties, right=right) for right in (False, True))
    nearest = down.where(down % 2 == 0, up) + 128 * quotients.signbit()
    return nearest.where(~quotients.isnan(), 0x7F).byte().to(keys.device)


def is_quantized(cache):
    return cache.itemsize == 1


def _places(cache, slots):
    """A view of the cache, and the index of each token's elements in that."""
    stored = cache.view(torch.uint8) if is_quantized(cache) else cache
    if not is_quantized(cache) or cache.shape[-1] != 584:
        return stored, torch.unravel_index(slots, cache.shape[:-1])
    size, byte = cache.shape[1], torch.arange(584, device=slots.device)
    page, token = slots[:, None] // size, slots[:, None] % size
    in_page = (576 * token + byte).where(byte < 576, 576 * size + 8 * token + byte - 576)
    return stored.view(len(cache), -1), (page, in_page)


def rows_of(cache, slots):
    """Each token's elements. Those of a quantised cache are uint8."""
    if not len(slots):
        dtype = torch.uint8 if is_quantized(cache) else cache.dtype
        return cache.new_empty(0, cache.shape[-1], dtype=dtype)
    stored, index = _places(cache, slots)
    return stored[index]


def put_rows(cache, slots, rows):
    if len(slots):
        stored, index = _places(cache, slots)
        stored[index] = rows
    return cache


def keys_of(kv, rope, slots, cache_format=None, kv_scale=1.0):
    rows = rows_of(kv, slots)
    if not is_quantized(kv):
        return fp64(rows if rope is None else torch.cat((rows, rows_of(rope, slots)), 1))
    if rows.shape[1] in (512, 576):
        return fp64(rows.view(FP8)) * kv_scale
    if rows.shape[1] == 584:
        values, rotary, exponents, _ = rows.split([448, 128, 7, 1], 1)
        powers = torch.nn.functional.pad(_powers_of_two(rows.device), (0, 1), value=torch.nan)
        scales = powers[exponents.long()].repeat_interleave(64, 1)
    else:
        if cache_format == "vllm_ascend":
            values, rotary, scales = rows.split([512, 128, 16], 1)
        else:
            values, scales, rotary = rows.split([512, 16, 128], 1)
        scales = fp64(scales.contiguous().view(torch.float32)).repeat_interleave(128, 1)
    values, rotary = values.contiguous().view(FP8), rotary.contiguous().view(torch.bfloat16)
    return torch.cat((fp64(values) * scales, fp64(rotary)), 1)


def _count(cache):
    return cache.shape[:-1].numel()


def slots_of(case):
    """``[T, K]``, with -1 for what is skipped. FP64 holds every sum that is in range.

    A second list follows the first, and its slots are numbered after those of `kv`.
    """
    slots = indices = fp64(case.indices.flatten(1))
    if case.offsets is not None:
        slots = indices + fp64(case.offsets[:, None])
    inside = (indices >= 0) & (slots >= 0) & (slots < _count(case.kv))
    slots = slots.where(inside, -1).long()
    if case.extra_kv is None:
        return slots
    extra = case.extra_indices.flatten(1).long().to(slots.device)
    inside = (extra >= 0) & (extra < _count(case.extra_kv))
    return torch.cat((slots, (extra + _count(case.kv)).where(inside, -1)), 1)


def listed_keys(case, listed):
    """Of slots in ascending order."""
    first, options = listed < _count(case.kv), (case.cache_format, case.kv_scale)
    keys = [keys_of(case.kv.detach(), case.rope, listed[first], *options)]
    if case.extra_kv is not None:
        keys.append(keys_of(case.extra_kv, None, listed[~first] - _count(case.kv), *options))
    return torch.cat(keys).detach()


def expect(case, grad_out=None, grad_lse=None):
    """The listed slots, and what is `Expected` by name. `grad_keys` has a row for each slot."""
    q = case.q if case.q_rope is None else torch.cat((case.q, case.q_rope), 2)
    slots = slots_of(case)
    listed = slots[slots >= 0].unique()
    keys = listed_keys(case, listed)[:, : q.shape[2]]
    step = max(_CHUNK_SCORES // (case.q.shape[1] * max(len(listed), 576)), 1)
    parts, sums = {}, {}
    for first in range(0, max(len(slots), 1), step):
        rows = slice(first, first + step)
        counts = keys.new_zeros(len(slots[rows]), len(listed) + 1)
        columns = torch.searchsorted(listed, slots[rows].contiguous())
        counts.scatter_add_(1, columns, (slots[rows] >= 0).double())
        grad = None if grad_out is None else fp64(grad_out[rows])
        of_lse = 0 if grad_lse is None else fp64(grad_lse[rows, :, None])
        for name, pair in _attend(case, q[rows], keys, counts[:, None, :-1], grad, of_lse):
            if name in ("grad_keys", "grad_sinks"):
                sums[name] = sums.get(name, 0) + torch.stack(pair)
            else:
                parts.setdefault(name, []).append(torch.stack(pair))

    expected = {}
    for name, (value, variance) in (sums | {n: torch.cat(p, 1) for n, p in parts.items()}).items():
        if name in ("lse", "grad_sinks"):
            last_step = 2.0**-19 * (value.abs() + (name == "lse")).nan_to_num(posinf=0)
        else:
            # The result's own rounding, and one that tied probabilities all share.
            last_step = 2**0.5 * ROUNDOFF[case.q.dtype] * value
        expected[name] = Expected(value, variance + last_step**2)
    return listed, expected


@torch.no_grad()
def _attend(case, q, keys, counts, grad, grad_lse):
    """Yields each result's name, value and variance, before its last rounding."""
    u, scale, q = ROUNDOFF[q.dtype], case.softmax_scale, fp64(q)
    sinks = q.new_full(q.shape[1:2], -torch.inf) if case.sinks is None else fp64(case.sinks)
    logits = scale * q @ keys.T
    lse = (logits + counts.log()).logsumexp(2)
    alone = (logits + counts.log() - lse[..., None]).exp().where(counts > 0, 0)
    lead = (lse - sinks).where(lse > -torch.inf, -torch.inf)
    p, values = alone * lead.sigmoid()[..., None], keys[:, : case.value_dim]
    out = p @ values

    # A probability's relative error is its logit's, and the log-sum-exp's. An error that a whole
    # row shares does not average out over it, so such terms count three times their noise.
    key_variance = (u * keys).square().where(keys != keys.to(case.q.dtype), 0)
    drift = 9 * scale**2 * q.square() @ key_variance.T if key_variance.any() else 0 * logits
    if not case.exact_scores:
        # Tensor cores truncate each partial sum, and the terms' magnitudes bound those.
        drift += (2.0**-18 * logits.abs() + 2.0**-20 * scale * q.abs() @ keys.abs().T) ** 2
    lse_variance = (alone * drift).sum(2)
    drift += lse_variance[..., None]
    p_variance = p.square() * (u**2 + drift)
    out_variance = p_variance @ values.square() + p.square() @ key_variance[:, : case.value_dim]
    yield "out", (out, out_variance + out.square() * lse_variance[..., None])
    yield "lse", (lse, lse_variance)
    if grad is None:
        return

    # Kernels take the mean of dP from the rounded output. A whole row shares its error.
    mean = (grad * out).sum(2, keepdim=True)
    mean_variance = 9 * (grad.square() * (out_variance + 2 * (u * out) ** 2)).sum(2, keepdim=True)
    ds = scale * (p * (grad @ values.T - mean) + alone * grad_lse)
    ds_variance = ds.square() * (2 * u**2 + drift) + (scale * p) ** 2 * mean_variance
    shared = mean_variance * (scale * p @ keys) ** 2
    yield "grad_q", (ds @ keys, ds_variance @ keys.square() + shared)

    def over_queries(weights, rows):
        total = weights.flatten(0, 1).T @ rows.flatten(0, 1)
        return torch.nn.functional.pad(total, (0, keys.shape[1] - rows.shape[2]))

    key_variance = over_queries(ds_variance, q.square()) + over_queries(p_variance, grad.square())
    yield "grad_keys", (over_queries(ds, q) + over_queries(p, grad), key_variance)
    sink, mean, mean_variance = (-lead).sigmoid(), mean[..., 0], mean_variance[..., 0]
    sink_variance = sink.square() * (mean_variance + mean.square() * (lse_variance + 2.0**-36))
    yield "grad_sinks", (-(sink * mean).sum(0), sink_variance.sum(0))


def check(case, out, lse, grad_out=None, grads=None, grad_lse=None):
    """`grads` are by the names of the arguments, and may lack some."""
    listed, expected = expect(case, grad_out, grad_lse)
    assert (out.dtype, lse.dtype) == (case.q.dtype, torch.float32)
    expected["out"].check("out", out)
    expected["lse"].check("lse", lse)
    for name, got in (grads or {}).items():
        assert (got.shape, got.dtype) == (getattr(case, name).shape, getattr(case, name).dtype)
        if name == "sinks":
            expected["grad_sinks"].check("grad_sinks", got)
            continue
        if name in ("q", "q_rope"):
            part = slice(case.q.shape[2]) if name == "q" else slice(case.q.shape[2], None)
            Expected(*(x[..., part] for x in expected["grad_q"])).check(f"grad_{name}", got)
            continue
        first = case.kv.shape[-1] if name == "rope" else 0
        slots = listed - _count(case.kv) * (name == "extra_kv")
        own = (slots >= 0) & (slots < _count(got))
        columns = Expected(*(x[own, first : first + got.shape[-1]] for x in expected["grad_keys"]))
        read = rows_of(got, slots[own])[:, : columns.value.shape[1]]
        columns.check(f"grad_{name}", read)
        assert got.count_nonzero() == read.count_nonzero(), f"grad_{name} of what was not read"
