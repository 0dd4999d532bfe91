"""The model as a chip that launchers can use."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import MODEL, Chip
from cann_ops_tilelang._jit.programs import Program, require_tilelang
from cann_ops_tilelang._torch.arguments import require_integers, require_range
from cann_ops_tilelang.testing._model.l2 import L2
from cann_ops_tilelang.testing._model.results import Estimate

# Seeds alternate between them. As floats, 0x7F bytes are huge and 0xFF bytes are NaN. Either alone
# can hide: a maximum ignores nothing huge, but top-k drops NaN, and -1 is a usual padding.
_POISONS = (0x7F, 0xFF)


class Model(Chip):
    def __init__(self, seed: int, cores: int, edit: Callable[[str], str] | None) -> None:
        require_tilelang()
        super().__init__(cores, torch.device("cpu"))
        self.estimates: list[Estimate] = []
        self._seed, self._poison, self._edit = seed, _POISONS[seed % 2], edit
        self._l2 = L2(cores)
        self.l2_bytes = self._l2.capacity

    def poison(self, tensor: Tensor) -> Tensor:
        tensor.view(-1).view(torch.uint8).fill_(self._poison)
        return tensor

    def build(self, program: Program) -> Callable[..., None]:
        """Unlike an NPU, the model compiles a kernel only if it is launched."""
        return functools.partial(self.launch, program)

    def launch(self, program: Program, *args: Tensor | int | float) -> None:
        """Lower a TileLang program to AscendC and run that, with its parameters in order."""
        from cann_ops_tilelang.testing._model.launch import launch  # imports TileLang

        estimate = launch(
            program,
            args,
            seed=self._seed,
            poison=self._poison,
            edit=self._edit,
            cube_cores=self.cube_cores,
            l2=self._l2,
        )
        self.estimates.append(estimate)


@contextmanager
def ascend_model(
    seed: int = 0, *, cores: int = 32, edit: Callable[[str], str] | None = None
) -> Iterator[Model]:
    """Send this thread's CPU tensors through the ops' Ascend launchers and generated AscendC.

    The source is compiled with the host's C++ compiler, against a model of the Ascend 950. A race,
    a deadlock, an access that is out of bounds or misaligned, or an intrinsic that the model
    doesn't know raises `AscendModelError`.

    Args:
        seed: Orders the cores and their pipes, under the kernel's own synchronisation. Under an
            odd seed, kernels also start in the saturating mode.
        cores: Cube cores, each with two vector cores. With few, a few rows reuse every buffer.
            Fewer than the chip's 32 get their share of L2 and of the bandwidths, so that 1/16 of
            the work on 2 cores has the estimate of all of it on 32.
        edit: Rewrites each kernel's AscendC before it is compiled.

    Yields:
        The model. `launch(program, *args)` runs a TileLang kernel of your own, `empty(shape,
        dtype)` makes a poisoned output for it, and `estimates` has the cost of each launch.
    """
    seed, cores = require_integers(seed=seed, cores=cores)
    require_range("seed", seed, 0, 2**63 - 1)
    require_range("cores", cores, 1, 256)
    model = Model(seed, cores, edit)
    token = MODEL.set(model)
    try:
        yield model
    finally:
        MODEL.reset(token)
