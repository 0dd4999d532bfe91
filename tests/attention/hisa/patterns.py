"""Scores that are hard on a selector of long rows, and the picks that they must give."""

import numpy as np
import torch

from tests.attention.hisa.inputs import noise


def _mixed(values, keys):
    return torch.tensor(values)[noise(keys).argsort() % len(values)]


def _high_where(chosen, by=100):
    return lambda keys: noise(keys) + by * chosen(torch.arange(keys), keys)


def _sampled(n, _keys):
    """Where the CUDA selector looks, to guess a threshold. It must recover from a bad guess."""
    return n % 128 == n // 128 * 37 % 128


PATTERNS = {
    "random": noise,
    "ascending": lambda keys: torch.arange(keys).float(),
    "descending": lambda keys: -torch.arange(keys).float(),
    "equal": torch.ones,
    "one_ulp_apart": lambda keys: 1 + noise(keys).argsort() % 4096 * 2.0**-23,
    "mostly_zero": lambda keys: (noise(keys) - 3).relu(),
    "mostly_nan": lambda keys: noise(keys).where(noise(keys).flip(0) > 3, torch.nan),
    "zero_or_negative": lambda keys: noise(keys).clamp(max=0),
    "few_values": lambda keys: noise(keys).round(),
    "ties_only_at_the_end": lambda keys: (torch.arange(keys) >= keys // 2).float(),
    "all_nan": lambda keys: torch.full((keys,), torch.nan),
    "nan_then_minus_infinity": lambda keys: torch.where(
        torch.arange(keys) < keys - 200, torch.nan, -torch.inf
    ),
    "infinities": lambda keys: _mixed([torch.inf, -torch.inf, torch.nan, 1, -1], keys),
    "minus_infinity_beats_nan": lambda keys: _mixed([-torch.inf, torch.nan], keys),
    "signed_zeros": lambda keys: noise(keys) * 0,
    "best_first": _high_where(lambda n, keys: n < 3000),
    "best_last": _high_where(lambda n, keys: n >= keys - 3000),
    "every_128th": _high_where(lambda n, keys: n % 128 == 0),
    "only_the_samples": _high_where(_sampled),
    "all_but_the_samples": _high_where(_sampled, by=-100),
}


def top(scores, start, end, count):
    """One row of the result. NumPy's stable sort puts NaN last, and takes -0.0 for 0.0."""
    best = np.sort(np.argsort(-scores[start:end].numpy(), kind="stable")[:count])
    return torch.tensor(np.pad(best, (0, count - len(best)), constant_values=-1)).int()
