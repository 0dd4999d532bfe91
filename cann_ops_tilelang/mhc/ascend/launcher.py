"""One launch for each pass."""

from torch import Tensor

from cann_ops_tilelang._ascend.chip import Program, chip_of

from .backward import backward_program
from .forward import forward_program


def mhc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
    chip = chip_of(x.device)
    streams, channels = residual.shape[-2:]
    kernel = chip.build(forward_program(streams, comb is not None, chip.vector_cores))
    out = chip.empty(residual.shape, residual.dtype)
    kernel(
        out.view(-1, streams, channels),
        x.view(-1, channels),
        post.view(-1, streams),
        residual.view(-1, streams, channels),
        *(() if comb is None else [comb.view(-1, streams**2)]),
    )
    return out


def _mhc_post_backward(
    grad_out: Tensor, x: Tensor, post: Tensor, residual: Tensor | None, comb: Tensor | None
) -> list[Tensor]:
    chip = chip_of(x.device)
    streams, channels = grad_out.shape[-2:]
    kernel = chip.build(backward_program(streams, comb is not None, chip.vector_cores))
    token_shapes = (channels,), (streams,), (streams, channels), (streams**2,)
    gradients, arguments = [], [grad_out.view(-1, streams, channels)]
    for tensor, shape in zip((x, post, residual, comb), token_shapes, strict=True):
        if tensor is not None:
            gradients.append(chip.empty(tensor.shape, tensor.dtype))
            arguments += tensor.view(-1, *shape), gradients[-1].view(-1, *shape)
    kernel(*arguments)
    return gradients


def programs(streams: int, cube_cores: int) -> dict[str, Program]:
    """Every kernel that a call with so many streams may launch."""
    vector_cores = 2 * cube_cores
    return {
        "forward": forward_program(streams, True, vector_cores),
        "backward": backward_program(streams, True, vector_cores),
        "identity_forward": forward_program(streams, False, vector_cores),
        "identity_backward": backward_program(streams, False, vector_cores),
    }
