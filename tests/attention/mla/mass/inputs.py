"""Calls of `attention_mass`, on the cases of `sparse_mla`."""

import torch

from cann_ops_tilelang import attention_mass
from tests.attention.mla.inputs import Random
from tests.attention.mla.mass import oracle

_NAMES = "q", "kv", "indices", "softmax_scale", "q_rope", "rope", "offsets"


def arguments(case, lse):
    return {name: getattr(case, name) for name in _NAMES} | {"lse": lse}


def any_lse(case):
    """Of the usual size. It takes no kernel of `sparse_mla`."""
    return Random(case.q.device, 7).normal(*case.q.shape[:2], dtype=torch.float32) + 6


def check(case, lse=None, function=attention_mass):
    lse = any_lse(case) if lse is None else lse
    mass = function(**arguments(case, lse))
    oracle.check(case, lse, mass)
    return mass
