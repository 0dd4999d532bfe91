"""The dense loss in FP64: the sparse loss's oracle, given whole windows and the teacher's mass."""

from types import SimpleNamespace

import torch

from tests.attention.indexer_loss.sparse import oracle as sparse


def windows_of(case):
    return (x.long().clamp(0, len(case.k)) for x in (case.cu_seqlen_ks, case.cu_seqlen_ke))


def logits_of(case):
    """For each row that counts: its number, its first key and its logits, ``[heads, keys]``."""
    starts, ends = windows_of(case)
    keys = case.teacher_k.detach()
    keys = keys[:, None] if keys.dim() == 2 else keys
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        if start < end:
            q = case.teacher_q.detach()[row].double().unflatten(0, (keys.shape[1], -1))
            logits = torch.einsum("ghd,sgd->ghs", q, keys[start:end].double())
            yield row, start, case.softmax_scale * logits.flatten(0, 1)


def lse_of(case):
    """That of each row's window alone."""
    lse = case.q.new_full(case.teacher_q.shape[:2], -torch.inf, dtype=torch.float64)
    for row, _, logits in logits_of(case):
        lse[row] = logits.logsumexp(1)
    return lse


def as_lists(case):
    """The call of `indexer_loss` that has the same result."""
    starts, ends = windows_of(case)
    width = max([0, *(ends - starts).tolist()])
    indices = starts[:, None] + torch.arange(width, device=starts.device)
    target = torch.zeros_like(indices, dtype=torch.float64)
    for row, _, logits in logits_of(case):
        lse = logits.logsumexp(1) if case.lse is None else case.lse.detach()[row].double()
        target[row, : logits.shape[1]] = (logits - lse[:, None]).exp().sum(0)
    shared = {name: getattr(case, name) for name in ("q", "k", "weights", "row_weights")}
    indices = indices.where(indices < ends[:, None], -1)
    return SimpleNamespace(indices=indices, target=target, offsets=None, **shared)


def check(case, loss, grads=None, factor=1.0):
    """`grads` are by the names of the arguments, and may lack some."""
    sparse.check(as_lists(case), loss, grads, factor)
