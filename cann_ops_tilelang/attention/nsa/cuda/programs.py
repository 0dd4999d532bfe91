"""The one kernel that every NSA op launches."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs


def sequence_table(arch: str) -> Programs:
    from . import list_sequences

    return {"list_sequences": partial(list_sequences.list_sequences_program, arch)}


def every(arch: str, **_: int) -> Programs:
    return sequence_table(arch)
