"""`project` gives what calling each map gives, whatever users have done to them."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils.parametrizations import weight_norm

from cann_ops_tilelang.attention.nsa.projections import project


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def twice(_module, values, *_):
    return tuple(2 * value for value in values)


def twice_the_output(_module, _inputs, out):
    return 2 * out


CHANGES = {
    "none": lambda _: None,
    "frozen": lambda linear: linear.requires_grad_(False),
    "bias": lambda linear: setattr(linear, "bias", nn.Parameter(torch.ones(3))),
    "subclass": lambda linear: setattr(linear, "__class__", Doubled),
    "patched": lambda linear: setattr(linear, "forward", lambda x: 2 * x @ linear.weight.T),
    "parametrized": weight_norm,
    "forward hook": lambda linear: linear.register_forward_hook(twice_the_output),
    "forward pre-hook": lambda linear: linear.register_forward_pre_hook(twice),
    "backward hook": lambda linear: linear.register_full_backward_hook(twice),
    "backward pre-hook": lambda linear: linear.register_full_backward_pre_hook(twice),
    "global hook": lambda _: register_module_forward_hook(twice_the_output),
}


def make_maps():
    torch.manual_seed(0)
    return nn.ModuleList(nn.Linear(8, width, bias=False) for width in (5, 3, 2))


def results(function, maps, rows=7, backward_context=contextlib.nullcontext):
    """The last output goes unused."""
    x = torch.linspace(-1, 1, rows * 8).view(rows, 8).requires_grad_()
    outputs = function(x, maps)
    leaves = [x, *(each for each in maps[:2].parameters() if each.requires_grad)]
    loss = sum(out.float().square().sum() for out in outputs[:2])
    with backward_context():
        return *outputs, *torch.autograd.grad(loss, leaves)


def one_by_one(x, maps):
    return [each(x) for each in maps]


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_map(change):
    maps = make_maps()
    handle = CHANGES[change](maps[1])
    with handle if change == "global hook" else contextlib.nullcontext():
        got = results(project, maps)
        torch.testing.assert_close(got, results(one_by_one, maps))
    assert (got[0].grad_fn is got[1].grad_fn) == (change in ("none", "frozen"))


def test_no_rows():
    maps = make_maps()
    torch.testing.assert_close(results(project, maps, 0), results(one_by_one, maps, 0))


def test_autocast():
    maps = make_maps()
    with torch.autocast("cpu"):
        torch.testing.assert_close(results(project, maps), results(one_by_one, maps))


def test_autocast_around_the_backward_pass_alone():
    maps = make_maps()
    grad_x = results(project, maps, backward_context=lambda: torch.autocast("cpu"))[3]
    torch.testing.assert_close(grad_x, results(one_by_one, maps)[3])
