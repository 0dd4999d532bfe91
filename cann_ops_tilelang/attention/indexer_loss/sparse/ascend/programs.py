"""The Ascend kernels of `indexer_loss`."""

from functools import partial

from cann_ops_tilelang._ascend.sparse.lists import lists_program
from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.mla.contract import MAX_INDICES

from .gradients import gradients_program
from .row_losses import row_losses_program
from .scores import scores_program


def loss(dim: int, cube_cores: int) -> Programs:
    return {
        "lists": partial(lists_program, MAX_INDICES, 2 * cube_cores),
        "scores": partial(scores_program, dim, cube_cores),
        "row_losses": partial(row_losses_program, 2 * cube_cores),
        "gradients": partial(gradients_program, dim, cube_cores),
    }


def every(cube_cores: int, dim: int = 128, **_: int) -> Programs:
    listed = loss(dim, cube_cores)
    del listed["lists"]  # sparse MLA has listed it
    return listed
