"""The package's CUDA programs, and what they lower to."""

from functools import partial

from cann_ops_tilelang._cuda import compiler
from cann_ops_tilelang._jit import programs

every = partial(programs.every, "cuda")


def source_of(trace):
    return getattr(trace, "func", trace)


def one_of_each_source(listed):
    """Some programs are listed several times, with other settings."""
    return {source_of(trace): name for name, trace in reversed(listed.items())}.values()


def lowered(program, arch):
    """The device's function, from which TileLang writes the CUDA C++."""
    (kernel,) = compiler.lower(program, arch).device_mod.functions.values()
    return kernel
