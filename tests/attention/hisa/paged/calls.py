"""One good set of arguments, from which each paged op takes its own."""

import inspect

import torch

from tests.attention.hisa.paged.engine import SMALL, Batch


def good_arguments(layout, device):
    """For all three ops, on a cache of 5 pages of 64 keys of 64."""
    arguments = Batch(SMALL, layout, device, [[0, 0], [0]], width=4).arguments()
    for name in ("cache", "page_means", "k_scale"):
        arguments[name] = arguments[name] if arguments[name] is None else arguments[name][:5]
    return arguments | {
        "scale_format": "fp32",
        "out": torch.zeros(3, 100, dtype=torch.int32, device=device),
        "k": torch.zeros(3, 64, dtype=torch.bfloat16, device=device),
        "slot_mapping": torch.arange(3, device=device),
        "pages": torch.arange(2, device=device),
        "power_of_two": True,
        "per_request": False,
    }


def call(function, arguments):
    return function(**{name: arguments[name] for name in inspect.signature(function).parameters})
