"""One launch for each pass."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from cann_ops_tilelang import _cuda
from cann_ops_tilelang._cuda.tiles import VECTOR

from .backward import backward_program, threads_for
from .forward import forward_program


def mhc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    streams, channels = residual.shape[-2:]
    out = residual.new_empty(residual.shape)
    with _cuda.on_device_of(x):
        kernel = _load(x.device, forward_program, streams, comb is not None, channels % VECTOR == 0)
        kernel(*_by_token(x, residual, post, comb, out))
    return out


def _mhc_post_backward(
    grad_out: Tensor, x: Tensor, post: Tensor, residual: Tensor | None, comb: Tensor | None
) -> list[Tensor]:
    (streams, channels), mixes = grad_out.shape[-2:], comb is not None
    settings = streams, mixes, channels % VECTOR == 0, threads_for(streams, mixes, channels)
    inputs = x, post, residual, comb
    gradients = [None if each is None else each.new_empty(each.shape) for each in inputs]
    with _cuda.on_device_of(x):
        _load(x.device, backward_program, *settings)(*_by_token(*inputs, grad_out, *gradients))
    return [each for each in gradients if each is not None]


def programs(streams: int, channels: int, arch: str) -> dict[str, _cuda.Program]:
    """Every kernel that a call with these sizes may launch, whatever its number of tokens."""
    found, aligned = {}, channels % VECTOR == 0
    for prefix, mixes in ("", True), ("identity_", False):
        threads = threads_for(streams, mixes, channels)
        found[f"{prefix}forward"] = forward_program(streams, mixes, aligned, arch)
        found[f"{prefix}backward"] = backward_program(streams, mixes, aligned, threads, arch)
    return found


@functools.cache
def _load(
    device: torch.device, program: Callable[..., _cuda.Program], *settings: int
) -> _cuda.Kernel:
    arch = _cuda.bf16_architecture(device)
    return _cuda.build({"only": program(*settings, arch)}, arch)["only"]


def _by_token(x: Tensor, *others: Tensor | None) -> tuple[Tensor | None, ...]:
    """Views with one dimension in place of the leading ones of `x`."""
    leading = x.dim() - 1
    if leading == 1:
        return x, *others
    return tuple(None if t is None else t.view(-1, *t.shape[leading:]) for t in (x, *others))
