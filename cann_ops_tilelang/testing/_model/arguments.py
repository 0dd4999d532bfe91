"""Match a launch's arguments to its program's parameters."""

from collections.abc import Sequence

from tilelang import tvm
from torch import Tensor

from cann_ops_tilelang._jit.programs import Program

Values = dict[str, Tensor | int | float]


def bind(program: Program, args: Sequence[Tensor | int | float]) -> Values:
    """Name each argument and dynamic size, with the checks that TileLang's host code makes."""
    if len(args) != len(program.params):
        raise TypeError(f"the program takes {len(program.params)} arguments, got {len(args)}")
    values: Values = {}
    sizes = []
    for parameter, arg in zip(program.params, args, strict=True):
        buffer = program.buffer_map.get(parameter)
        values[parameter.name if buffer is None else buffer.data.name] = arg
        if buffer is None:
            continue
        wanted = f"a CPU tensor of {buffer.dtype} and shape {list(buffer.shape)}"
        if not isinstance(arg, Tensor):
            raise TypeError(f"{buffer.name} must be {wanted}, got {type(arg).__name__}")
        complaint = (
            f"{buffer.name} must be {wanted}, with strides {list(buffer.strides)}, "
            f"got {arg.dtype} of shape {list(arg.shape)} and strides {arg.stride()} on {arg.device}"
        )
        if (
            not arg.is_cpu
            or f"torch.{buffer.dtype}" != str(arg.dtype)
            or arg.dim() != len(buffer.shape)
        ):
            raise ValueError(complaint)
        sizes += [(*pair, complaint) for pair in zip(buffer.shape, arg.shape, strict=True)]
        sizes += [
            (declared, stride, complaint)
            for declared, stride, size in zip(buffer.strides, arg.stride(), arg.shape, strict=False)
            if size > 1 or isinstance(declared, tvm.tirx.Var)
        ]
    for declared, size, _ in sizes:
        if isinstance(declared, tvm.tirx.Var):
            values.setdefault(declared.name, size)
    for declared, size, complaint in sizes:
        if evaluate(declared, values) != size:
            raise ValueError(complaint)
    return values


def evaluate(expression: tvm.tirx.PrimExpr, values: Values) -> int:
    if isinstance(expression, tvm.tirx.IntImm):
        return int(expression)
    if isinstance(expression, tvm.tirx.Var):
        return int(values[expression.name])
    known = {
        variable: tvm.tirx.const(values[variable.name], variable.dtype)
        for variable in tvm.tirx.analysis.undefined_vars(expression)
    }
    return int(tvm.arith.Analyzer().simplify(tvm.tirx.stmt_functor.substitute(expression, known)))
