"""`attention_mass` in FP64, with the error that sums in FP32 may cause."""

import torch

from tests.attention.mla.oracle import Expected, keys_of, slots_of
from tests.backends import fp64

_CHUNK_ELEMENTS = 2**24


def queries_of(case):
    return case.q if case.q_rope is None else torch.cat((case.q, case.q_rope), 2)


@torch.no_grad()
def expect(case, lse):
    slots, queries = slots_of(case), queries_of(case)
    value, error = torch.zeros(2, *slots.shape, dtype=torch.float64, device=slots.device)
    step = max(_CHUNK_ELEMENTS // max(slots.shape[1] * 576, 1), 1)
    for first in range(0, len(slots), step):
        rows = slice(first, first + step)
        valid, q = slots[rows] >= 0, fp64(queries[rows]) * case.softmax_scale
        keys = q.new_zeros(*valid.shape, q.shape[2])
        keys[valid] = keys_of(case.kv, case.rope, slots[rows][valid])[:, : q.shape[2]]
        logits, shift = q @ keys.mT, fp64(lse[rows, :, None])
        p = (logits - shift).exp().where(valid[:, None], 0)
        # Tensor cores truncate each partial sum, and the terms' magnitudes bound those.
        drift = 2.0**-19 * (1 + logits.abs() + shift.abs()) + 2.0**-20 * q.abs() @ keys.abs().mT
        value[rows], error[rows] = p.sum(1), (p * drift).where(p > 0, 0).sum(1)
    return Expected(value, error**2)


def check(case, lse, mass):
    assert (mass.dtype, mass.requires_grad) == (torch.float32, False)
    expect(case, lse).check("mass", mass)
