"""What the driver needs to know about an op."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

Call = Callable[[], object]
Tensors = Tensor | Sequence[Tensor]


class Workload(Protocol):
    """One op at one shape: a frozen dataclass, whose fields are those of a manifest's `shape`.

    Constructing it raises `TypeError` or `ValueError`, naming the field, for a shape that the op
    would refuse.
    """

    def inputs(self, device: torch.device) -> Any:
        """Made on the device, from a fixed seed."""

    def flops(self) -> int:
        """The operations that no implementation can avoid."""

    def bytes(self) -> int:
        """Each input read once, and each output written once."""

    def call(self, inputs: Any) -> Call:
        """The op as a user calls it."""

    def configuration(self, device: torch.device) -> Mapping[str, int]:
        """How the op's kernels are configured in that call."""

    def tunings(self, inputs: Any) -> list[tuple[Mapping[str, int], Call]]:
        """Every configuration to try when tuning; none if the back end has no choices."""

    def others(self, inputs: Any) -> dict[str, Call]:
        """A plain PyTorch baseline, and every peer that is installed."""


class Untuned:
    """For a workload whose op has no choices to try."""

    def configuration(self, device: torch.device) -> Mapping[str, int]:
        return {}

    def tunings(self, inputs: Any) -> list[tuple[Mapping[str, int], Call]]:
        return []


class Replay:
    """Replays a CUDA graph of `eager`. The first call, which is never timed, captures it."""

    def __init__(self, eager: Call) -> None:
        self.eager = eager

    @functools.cached_property
    def _captured(self) -> tuple[torch.cuda.CUDAGraph, object]:
        self.eager()  # Nothing may compile during a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, self.eager()

    def __call__(self) -> object:
        graph, result = self._captured
        graph.replay()
        return result


def replayed(call: Call, graph: bool, device: torch.device) -> Call:
    """In a graph if that is asked for, and the device has them."""
    return Replay(call) if graph and device.type == "cuda" else call


def require_passes(passes: object) -> None:
    if passes not in ("forward", "backward", "both"):
        raise ValueError(f"passes must be 'forward', 'backward' or 'both', got {passes!r}")


def in_passes(passes: str, forward: int, backward: int) -> int:
    """The cost of those passes, given that of each."""
    return forward * (passes != "backward") + backward * (passes != "forward")


def passes_of(
    forward: Callable[[], Tensors], passes: str, leaves: Sequence[Tensor], grad: Tensors
) -> Call:
    """A call that runs `"forward"`, `"backward"` or `"both"`. The `leaves` require gradients."""
    if passes == "forward":
        return torch.no_grad()(forward)
    if passes == "both":
        return lambda: torch.autograd.grad(forward(), leaves, grad)
    # The graph is built by the first call, which is never timed.
    out = functools.cache(forward)
    return lambda: torch.autograd.grad(out(), leaves, grad, retain_graph=True)
