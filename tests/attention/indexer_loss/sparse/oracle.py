"""The sparse loss in FP64, differentiated by autograd, with the error that rounding may cause.

Beside each result goes its noise, as in sparse MLA's oracle. A kernel rounds the scores' gradient,
the weighted queries and its results to BF16, and sums in FP32.
"""

import torch

from tests.attention.mla.oracle import ROUNDOFF, Expected
from tests.backends import fp64

_CHUNK_DOTS = 2**23
# Of a sum in FP32, relative to its terms' magnitudes. Tensor cores truncate.
_SUM_ERROR = 2.0**-21


def slots_of(case):
    """``[T, K]``, with -1 for what is skipped. FP64 holds every sum that is in range."""
    slots = indices = fp64(case.indices.flatten(1))
    if case.offsets is not None:
        slots = indices + fp64(case.offsets[:, None])
    return slots.where((indices >= 0) & (slots >= 0) & (slots < len(case.k)), -1).long()


def expect(case, factor=1.0):
    """What is `Expected` of the loss and of the gradients of `factor` times it, by name."""
    slots, target = slots_of(case), fp64(case.target)
    target = target.where(slots >= 0, 0)
    rows = torch.ones_like(target.sum(1)) if case.row_weights is None else fp64(case.row_weights)
    counted = ((target.sum(1) != 0) & (rows != 0)).nonzero().flatten()
    like = {"loss": rows.new_empty(1), "q": case.q, "k": case.k, "weights": case.weights}
    sums = {name: rows.new_zeros(2, *x.shape) for name, x in like.items()}
    step = max(_CHUNK_DOTS // max(slots.shape[1] * max(case.q.shape[1:]), 1), 1)
    for part in counted.split(step) if len(counted) else ():
        valid = slots[part] >= 0
        keys = fp64(case.k.detach()[slots[part]]).where(valid[..., None], 0)
        q, weights = fp64(case.q.detach()[part]), fp64(case.weights.detach()[part])
        u = ROUNDOFF[case.q.dtype]
        loss, of_q, of_keys, of_weights = _rows(
            q, keys, weights, target[part], valid, rows[part, None], u
        )
        sums["loss"] += loss[:, None]
        sums["q"][:, part], sums["weights"][:, part] = of_q, of_weights
        sums["k"].index_add_(1, slots[part][valid], of_keys[:, valid])

    expected = {}
    for name, (value, variance) in sums.items():
        scale = 1 if name == "loss" else factor
        # A gradient may be rounded before it is scaled, and again after.
        last_steps = 2 * (ROUNDOFF.get(like[name].dtype, _SUM_ERROR) * value) ** 2
        expected[name] = Expected(scale * value, scale**2 * (variance + last_steps))
    return expected


@torch.enable_grad()
def _rows(q, keys, weights, target, valid, factors, u):
    """The value and the variance, stacked, of the loss and of its gradient by each of the three."""
    leaves = [x.requires_grad_() for x in (q, keys, weights)]
    dots = torch.einsum("thd,tsd->ths", q, keys)
    scores = torch.einsum("th,ths->ts", weights, dots.relu())
    log_predicted = scores.masked_fill(~valid, -torch.inf).log_softmax(1).masked_fill(~valid, 0)
    p = target / target.sum(1, keepdim=True)
    loss = (factors * (p.xlogy(p) - p * log_predicted)).sum()
    *grads, grad_scores = torch.autograd.grad(loss, [*leaves, scores])

    q, keys, weights, dots, log_predicted = (x.detach() for x in (*leaves, dots, log_predicted))
    dot_error = _SUM_ERROR * torch.einsum("thd,tsd->ths", q.abs(), keys.abs())
    predicted = log_predicted.exp() * valid
    drift = torch.einsum("th,ths->ts", weights.abs(), dot_error)
    drift += (predicted * drift).sum(1, keepdim=True) + _SUM_ERROR * (4 + log_predicted.abs())
    loss_error = factors.abs() * (p * drift + _SUM_ERROR * p.xlogy(p).abs())
    score_variance = 2 * (u * grad_scores) ** 2
    score_variance += factors**2 * ((predicted * drift) ** 2 + (4 * _SUM_ERROR * p) ** 2)
    # A dot product near 0 may fall on either side of the ReLU.
    unsure = (dots.abs() < dot_error) & (dots != 0)
    variance = (dots > 0) * score_variance[:, None] + unsure * 4 * grad_scores[:, None] ** 2
    variances = (
        weights[..., None] ** 2 * (variance @ keys**2),
        variance.mT @ (weights[..., None] * q) ** 2,
        (variance * dots**2 + (grad_scores[:, None] * 4 * dot_error) ** 2).sum(2),
    )
    pairs = (loss.detach(), loss_error.sum() ** 2), *zip(grads, variances, strict=True)
    return [torch.stack(pair) for pair in pairs]


def check(case, loss, grads=None, factor=1.0):
    """`grads` are by the names of the arguments, and may lack some."""
    expected = expect(case, factor)
    assert (loss.shape, loss.dtype) == ((), torch.float32)
    expected["loss"].check("loss", loss[None])
    for name, got in (grads or {}).items():
        assert got.dtype == getattr(case, name).dtype
        expected[name].check(f"grad_{name}", got)
