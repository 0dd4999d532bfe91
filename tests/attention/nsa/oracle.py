"""NSA from its definition, as dense masked attention. It shares no code with the package.

Given FP64 it is the truth. Given 16-bit tensors it rounds as plain PyTorch attention does, which
sets how far a result may be from the truth.
"""

import itertools
import math

import torch


def spans(cu_seqlens, cu_seqlens_k=None):
    """For each sequence: its queries, its keys, and its queries' positions as a column."""
    queries = itertools.pairwise(cu_seqlens.tolist())
    keys = itertools.pairwise((cu_seqlens if cu_seqlens_k is None else cu_seqlens_k).tolist())
    for (first, end), (first_key, end_key) in zip(queries, keys, strict=True):
        length = end_key - first_key
        position = torch.arange(length - (end - first), length, device=cu_seqlens.device)
        yield slice(first, end), slice(first_key, end_key), position[:, None]


def product(equation, a, b):
    """A matmul as tensor cores do it. On a CPU, 16-bit ones are slow."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return torch.einsum(equation, a.to(wide), b.to(wide)).to(a.dtype)


def probabilities(q, k, mask, scale):
    """[Hq, queries, keys]. `mask` is [queries, keys] or [Hkv, queries, keys]."""
    group = q.shape[1] // k.shape[1]
    mask = mask.repeat_interleave(group, 0) if mask.dim() == 3 else mask
    scores = product("thd,shd->hts", q, k.repeat_interleave(group, 1))
    scores = scores * (scale or q.shape[2] ** -0.5)
    empty = ~mask.any(-1, keepdim=True)
    return scores.masked_fill(~mask & ~empty, -math.inf).softmax(-1) * ~empty


def attend(q, k, v, mask, scale):
    values = v.repeat_interleave(q.shape[1] // k.shape[1], 1)
    return product("hts,shd->thd", probabilities(q, k, mask, scale), values)


def block_mask(listed, block_size, position, keys):
    key = torch.arange(keys, device=listed.device)
    mask = torch.zeros(*listed.shape[:2], keys, dtype=torch.bool, device=listed.device)
    for block in listed.unbind(2):
        mask |= block[..., None] == key // block_size
    return mask & (key <= position)


def selected(q, k, v, block_indices, block_size, cu_seqlens, scale=None, cu_seqlens_k=None):
    out = q * 0
    for rows, keys, position in spans(cu_seqlens, cu_seqlens_k):
        mask = block_mask(block_indices[:, rows], block_size, position, len(k[keys]))
        out[rows] = attend(q[rows], k[keys], v[keys], mask, scale)
    return out


def compress(x, cu_seqlens, weight=None, position=None, kernel_size=32, kernel_stride=16):
    starts = {
        first // kernel_stride + c: start
        for first, end in itertools.pairwise(cu_seqlens.tolist())
        for c, start in enumerate(range(first, end - kernel_size + 1, kernel_stride))
    }
    out = x[: len(x) // kernel_stride] * 0
    if starts:
        windows = torch.stack([x[start : start + kernel_size] for start in starts.values()])
        windows = windows.transpose(1, 2) + (0 if position is None else position)
        mean = weight is None
        out[list(starts)] = (
            windows.mean(2) if mean else product("chi,hid->chd", windows.flatten(2), weight)
        )
    return out


def visible_entries(keys, position, settings):
    """A sequence's compressed rows, and which of them each query sees."""
    size, stride = settings["kernel_size"], settings["kernel_stride"]
    count = len(range(keys.start, keys.stop - size + 1, stride))
    last = torch.arange(count, device=position.device) * stride + size - 1
    return slice(keys.start // stride, keys.start // stride + count), last <= position


def native(
    q, k, v, k_compressed, v_compressed, gates, cu_seqlens, picks, settings, cu_seqlens_k=None
):
    scale = settings.get("softmax_scale")
    out = selected(q, k, v, picks, settings["block_size"], cu_seqlens, scale, cu_seqlens_k)
    out = out * gates[..., 1:2]
    for rows, keys, position in spans(cu_seqlens, cu_seqlens_k):
        entries, mask = visible_entries(keys, position, settings)
        compressed = attend(q[rows], k_compressed[entries], v_compressed[entries], mask, scale)
        behind = position - torch.arange(len(k[keys]), device=q.device)
        mask = (behind >= 0) & (behind <= settings["window_size"])
        sliding = attend(q[rows], k[keys], v[keys], mask, scale)
        out[rows] += gates[rows, :, 0:1] * compressed + gates[rows, :, 2:3] * sliding
    return out


def block_scores(q, k_compressed, keys, position, settings):
    """[Hkv, queries, blocks]: infinite for a block that must be kept, -1 for one in the future."""
    entries, mask = visible_entries(keys, position, settings)
    shares = probabilities(
        q.double(), k_compressed[entries].double(), mask, settings.get("softmax_scale")
    )
    shares = shares.unflatten(0, (k_compressed.shape[1], -1)).sum(1)
    a = settings["kernel_size"] // settings["kernel_stride"]
    b = settings["block_size"] // settings["kernel_stride"]
    blocks = -(-(keys.stop - keys.start) // settings["block_size"])
    counts = torch.zeros(shares.shape[2], blocks, dtype=torch.float64)
    for j, u, w in itertools.product(range(blocks), range(a), range(b)):
        if 0 <= (c := j * b - (a - 1) + u + w) < len(counts):
            counts[c, j] += 1
    block = torch.arange(blocks, device=q.device)
    behind = position // settings["block_size"] - block
    forced = (block < settings["init_blocks"]) | (behind < settings["local_blocks"])
    return (shares @ counts.to(q.device)).masked_fill(forced, math.inf).masked_fill(behind < 0, -1)


def assert_best_blocks(picks, q, k_compressed, cu_seqlens, settings, cu_seqlens_k=None):
    """Ascending, as many as are visible, and none that FP32 rounding can't explain."""
    outside = torch.ones(len(q), dtype=torch.bool, device=q.device)
    for rows, keys, position in spans(cu_seqlens, cu_seqlens_k):
        if rows.start == rows.stop:
            continue
        outside[rows] = False
        scores, mine = block_scores(q[rows], k_compressed, keys, position, settings), picks[:, rows]
        slots = torch.arange(settings["topk"], device=q.device)
        used = (slots < (scores >= 0).sum(2, keepdim=True)).expand_as(mine)
        assert torch.equal(mine >= 0, used)
        assert (mine[~used] == -1).all()
        assert (mine.diff(dim=2) > 0)[used[..., 1:]].all()
        kept = (mine[..., None] == torch.arange(scores.shape[2], device=q.device)).any(2)
        worst_kept = scores.masked_fill(~kept, math.inf).amin(2)
        best_dropped = scores.masked_fill(kept, -1).amax(2)
        assert (worst_kept >= 0).all()
        assert (worst_kept >= best_dropped * (1 - 1e-4) - 1e-30).all()
        assert (best_dropped < math.inf).all()
    assert (picks[:, outside] == -1).all()


def rope(x, position, theta):
    if theta is None:
        return x
    half = x.shape[2] // 2
    frequency = theta ** -(torch.arange(half, dtype=torch.float64, device=x.device) / half)
    turn = torch.polar(torch.ones_like(frequency), position[:, None, None] * frequency)
    turned = torch.complex(*x.double().split(half, 2)) * turn
    return torch.cat((turned.real, turned.imag), 2).to(x.dtype)


def with_gradients(function, inputs, dtype=None, seed=1):
    """The output, then the gradient of each input for a seeded gradient of it."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    out = function(*leaves)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(seed)).bfloat16()
    grads = torch.autograd.grad(
        out, leaves, grad.to(out), allow_unused=True, materialize_grads=True
    )
    return [out.detach(), *grads]


def assert_as_exact(got, truth, plain, name="out"):
    """No further from the truth than twice the plain result is, at worst and on the whole."""
    assert (got.shape, got.dtype) == (plain.shape, plain.dtype), name
    if truth.numel() == 0:
        return
    error, allowed = (got.double() - truth).abs(), (plain.double() - truth).abs()
    # FP32 has no rounding of intermediates to set a level, so sums in any order must pass.
    floor = 1e-5 if got.dtype == torch.float32 else torch.finfo(got.dtype).eps / 4
    assert error.max() <= 2 * allowed.max() + floor * truth.abs().max() + 1e-5, name
    assert error.norm() <= 2 * allowed.norm() + floor * truth.norm() + 1e-5, name


def assert_matches(function, definition, inputs, names="q k v"):
    results = (
        with_gradients(function, inputs),
        with_gradients(definition, inputs, torch.float64),
        with_gradients(definition, inputs),
    )
    for name, *triple in zip(["out", *names.split()], *results, strict=True):
        assert_as_exact(*triple, name)
