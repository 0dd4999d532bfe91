"""The Ascend kernels of `mhc_pre`'s forward pass. A cube core has two vector cores."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs

from .gates import gates_program
from .mix import mix_program
from .plan import Form
from .project import project_program
from .split import split_program


def split(dtype: str, cube_cores: int) -> Programs:
    return {"split": partial(split_program, dtype, 2 * cube_cores)}


def forward(form: Form, cube_cores: int) -> Programs:
    return {
        "project": partial(project_program, form.rows, form.parts, cube_cores),
        "gates": partial(gates_program, form.streams, form.gates, 2 * cube_cores),
        "mix": partial(mix_program, form.streams, form.dtype, 2 * cube_cores),
    }


def every(cube_cores: int, **_: int) -> Programs:
    return split("float32", cube_cores) | forward(Form(), cube_cores)
