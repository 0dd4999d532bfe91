"""The CUDA kernels of `indexer_loss`."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.indexer_loss.sparse.cuda.plan import Form, KeyGradient, form_for


def loss(form: Form, of_queries: bool, of_keys: KeyGradient, arch: str) -> Programs:
    from .loss import loss_program

    return {"loss": partial(loss_program, form, of_queries, of_keys, arch)}


def rounding(_arch: str) -> Programs:
    from cann_ops_tilelang._cuda.fixed_point import round_program

    return {"round_sums": partial(round_program, "float32")}


def every(arch: str, heads: int = 64, dim: int = 128, **_: int) -> Programs:
    form, listed = form_for(heads, dim, "float32"), {}
    for of_keys in (KeyGradient.FLOATS, KeyGradient.BOUNDS, KeyGradient.FIXED_POINT):
        of_queries = of_keys is not KeyGradient.BOUNDS
        listed[f"loss_{of_keys.name.lower()}"] = loss(form, of_queries, of_keys, arch)["loss"]
    return listed | rounding(arch)
