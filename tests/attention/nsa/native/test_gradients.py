"""The backward pass, in which the selected and the sliding branch share their nearby keys."""

import pytest
import torch

from tests.attention.nsa.inputs import (
    BUILDS,
    DEFAULT,
    make_inputs,
    offsets,
    settings_of,
)
from tests.attention.nsa.native.checks import check

_GATES = {
    "positive": torch.sigmoid,
    "some zero": torch.relu,
    "window closed": lambda gates: gates * gates.new_tensor([1, 1, 0]),
    "selected closed": lambda gates: gates * gates.new_tensor([1, 0, 1]),
    "cancelling": lambda gates: gates[..., [0, 1, 1]] * gates.new_tensor([0, 1, -1]),
    "tiny": lambda gates: gates / 2**12,
    "large": lambda gates: gates * 2**7,
}


@pytest.mark.cuda
@pytest.mark.parametrize("gates", _GATES)
@pytest.mark.parametrize("schedule", ["nsa", "fsa"])
@pytest.mark.parametrize("build", BUILDS[:3], ids=str)
def test_any_gates(device, build, schedule, gates):
    """The backward pass folds them into the probabilities, and joins those of two branches."""
    inputs = make_inputs(build, 1100, device)
    inputs[5] = _GATES[gates](inputs[5])
    check(inputs, offsets([1100], device), settings_of(build) | {"window_size": 300}, schedule)


@pytest.mark.cuda
@pytest.mark.parametrize("window", [0, 62, 63, 64, 127, 128, 1983, 1984, 2**24])
def test_selected_blocks_on_either_side_of_the_windows_edge(device, window):
    options = settings_of(DEFAULT) | {"window_size": window}
    check(make_inputs(DEFAULT, 2203, device), offsets([2203], device), options, "fsa")
