"""`compress_kv` in FP64, an entry at a time, with autograd for its gradients."""

import torch


def compress(values, gates, cu_seqlens, ratio, *, bias=None, overlap=False):
    tokens, width = values.shape
    dim = width // 2 if overlap else width
    bias = values.new_zeros(ratio, width) if bias is None else bias
    entries, cu_entries, first = [], [], None
    for offset in cu_seqlens.tolist():
        end = min(max(offset, first or 0), tokens)
        for start in [] if first is None else range(first, end - ratio + 1, ratio):
            pieces = [(slice(start, start + ratio), slice(width - dim, width))]
            if overlap and start > first:
                pieces.append((slice(start - ratio, start), slice(0, dim)))
            logits = torch.cat([gates[rows, half] + bias[:, half] for rows, half in pieces])
            terms = torch.cat([values[piece] for piece in pieces])
            weights = (logits - logits.detach().amax(0)).exp()
            entries.append((weights * terms).sum(0) / weights.sum(0))
        cu_entries.append(len(entries))
        first = end
    entries += [values.new_zeros(dim)] * (tokens // ratio - len(entries))
    stacked = torch.stack(entries) if entries else values.new_zeros(0, dim)
    return stacked, torch.tensor(cu_entries, dtype=torch.int32)


def results(op, case):
    """`entries`, `cu_entries`, and the gradients of the values, the gates and any bias."""
    leaves = [each.detach().requires_grad_() for each in case[:3] if each is not None]
    entries, cu_entries = case._replace(**dict(zip(case._fields, leaves, strict=False))).call(op)
    if not entries.requires_grad:
        return entries, cu_entries, *map(torch.zeros_like, leaves)
    grads = torch.autograd.grad(entries, leaves, case.grad)
    return entries.detach(), cu_entries, *grads


def check(got, case):
    """Each result is rounded once, from sums with FP32's error."""
    floats = {name: getattr(case, name) for name in ("values", "gates", "bias", "grad")}
    wide = {name: each.cpu().double() for name, each in floats.items() if each is not None}
    expected = results(compress, case._replace(**wide))
    likes = [case.values, case.cu_seqlens, *(each for each in case[:3] if each is not None)]
    for mine, theirs, like in zip(got, expected, likes, strict=True):
        assert mine.dtype == like.dtype
        if mine.is_floating_point() and mine.numel():
            atol = 4e-6 * max(theirs.nan_to_num(0, 0, 0).abs().max().item(), 1)
            rtol = torch.finfo(mine.dtype).eps / 2
            torch.testing.assert_close(
                mine.cpu().double(), theirs, rtol=rtol, atol=atol, equal_nan=True
            )
        else:
            assert mine.shape == theirs.shape
            assert mine.tolist() == theirs.tolist()
