"""The CUDA kernels of `dense_indexer_loss`. The numbers of heads are run-time values."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs


def loss(dim: int, teacher_dim: int, has_lse: bool, arch: str) -> Programs:
    from .groups import plan_groups_program
    from .rounds import rounds_program
    from .teacher_lse import teacher_lse_program
    from .transpose import transpose_program

    return {
        "plan_groups": partial(plan_groups_program, arch),
        "transpose": partial(transpose_program, arch),
        "rounds": partial(rounds_program, dim, teacher_dim, arch),
    } | ({} if has_lse else {"teacher_lse": partial(teacher_lse_program, teacher_dim, arch)})


def every(arch: str, dim: int = 128, **_: int) -> Programs:
    return loss(dim, 576, False, arch)
