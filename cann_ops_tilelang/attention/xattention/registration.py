"""Registers XAttention's ops, which all run the same way."""

from collections.abc import Callable, Collection
from typing import Any

from cann_ops_tilelang import _library

_BACKENDS = {"CPU": f"{__package__}.reference", "CUDA": f"{__package__}.cuda.launcher"}


def define(
    name: str, allocate: Callable[..., Any], autocast: Collection[int] = ()
) -> Callable[..., Any]:
    """`allocate` checks the arguments and returns empty outputs, and so is also the fake.

    The back end's function gets those outputs to fill, and then the arguments.
    """

    def run(backend: Callable[..., None], *arguments: Any) -> Any:
        result = allocate(*arguments)
        outputs = result if isinstance(result, tuple) else (result,)
        if outputs[0].numel() > 0:
            backend(*outputs, *arguments)
        return result

    op = _library.define(name, fake=allocate, run=run, backends=_BACKENDS, autocast=autocast)
    _library.refuse_backward(op)
    return op
