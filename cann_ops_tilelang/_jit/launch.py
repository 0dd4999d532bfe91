"""Launching by name.

A launch reads `kernels.combine(out=out, partials=partials, scale=scale)`, with the names of the
program's own parameters. They are put in order once, when the kernel is loaded.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from cann_ops_tilelang._jit.programs import Program

Kernel = Callable[..., None]  # queues a program, given its parameters as keywords


class EntryPoint(NamedTuple):
    """A compiled program, which takes its parameters by position."""

    call: Callable[..., None]
    parameters: tuple[str, ...]


class Launch(NamedTuple):
    """A call of `kernels.<kernel>` in the source."""

    place: str
    kernel: str
    keywords: tuple[str | None, ...]  # None stands for a splat, or an argument without a name


def parameters_of(program: Program) -> tuple[str, ...]:
    """As they are written in the source.

    Tracing renames a scalar after each macro parameter that it passes through, so the names come
    from the traced function. A copy, such as `with_attr` makes, no longer knows that function.
    """
    if function := getattr(program, "orig_func", None):
        return tuple(inspect.signature(function).parameters)
    return tuple(parameter.name.removesuffix("_handle") for parameter in program.params)


def by_name(name: str, entry_point: EntryPoint) -> Kernel:
    """The function is generated, as `namedtuple`'s are. A lookup for each name would be slower."""
    parameters = ", ".join(entry_point.parameters)
    kernel = eval(f"lambda *, {parameters}: __call({parameters})", {"__call": entry_point.call})
    kernel.__qualname__ = name
    return kernel


def check_launches(folder: Path, entry_points: Mapping[str, EntryPoint]) -> None:
    """Check each launch of these kernels in a folder, even one that only a rare shape reaches."""
    for launch in launches_in(folder):
        if launch.kernel in entry_points:
            _check(launch, entry_points[launch.kernel].parameters)


def _check(launch: Launch, parameters: Sequence[str]) -> None:
    if None in launch.keywords:
        fault = "passes values without their names"
    elif unknown := [name for name in launch.keywords if name not in parameters]:
        fault = f"passes the unknown {unknown[0]}"
    elif missing := [name for name in parameters if name not in launch.keywords]:
        fault = f"lacks {missing[0]}"
    else:
        return
    raise TypeError(
        f"{launch.place}: the launch of {launch.kernel} {fault}; it takes {', '.join(parameters)}"
    )


@functools.cache
def launches_in(folder: Path) -> list[Launch]:
    found = []
    for path in sorted(folder.glob("*.py")):
        source = path.read_bytes()
        for node in ast.walk(ast.parse(source)) if b"kernels." in source else ():
            match node:
                case ast.Call(
                    ast.Attribute(
                        ast.Name("kernels") | ast.Attribute(attr="kernels" | "_kernels"), kernel
                    )
                ):
                    keywords = *[None] * len(node.args), *(each.arg for each in node.keywords)
                    found.append(Launch(f"{path}:{node.lineno}", kernel, keywords))
    return found
