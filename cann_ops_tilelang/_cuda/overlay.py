"""Lets the phases of one kernel use the same shared memory, like the members of a union.

    @overlay.enabled
    @T.prim_func
    def kernel(...):
        with T.Kernel(...):
            kept = T.alloc_shared(...)
            with overlay.phase():
                ...  # what is allocated here
            T.sync_threads()
            with overlay.phase():
                ...  # lies over what is allocated here

TileLang can reuse a buffer after the last statement that names it. That alone is unsound: it knows
nothing of loops, of copies in flight, or of warps that lag behind. So a phase begins and ends with
a statement that does nothing but name every buffer in scope. These then all get places of their
own, from the largest to the smallest.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import tilelang.language as T
from tilelang import PassConfigKey, tvm
from tilelang.language.eager.builder import Builder

from cann_ops_tilelang._cuda.primitives import Buffer
from cann_ops_tilelang._jit.programs import Program

_PASSES = {
    PassConfigKey.TL_DISABLE_SHARED_MEMORY_REUSE.value: False,
    PassConfigKey.TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE.value: True,
}

# A kind of scope that TileLang's analysis of lifetimes knows, and that emits no code.
_SCOPE = "extern_scope"

# For each program that is being traced, the numbers of the buffers whose phase has ended.
_ENDED: WeakKeyDictionary[Builder, set[int]] = WeakKeyDictionary()


def enabled(program: Program) -> Program:
    """Repeats each phase's last statement at its start, where its buffers were not yet known."""

    def enclose(node: tvm.tirx.AttrStmt) -> tvm.tirx.Stmt:
        if node.attr_key != _SCOPE:
            return node
        last = node.body
        while not isinstance(last, tvm.tirx.Evaluate):
            last = last.seq[-1] if isinstance(last, tvm.tirx.SeqStmt) else last.body
        return tvm.tirx.SeqStmt([last, node])

    body = tvm.tirx.stmt_functor.ir_transform(program.body, None, enclose, ["tirx.AttrStmt"])
    passes = {**program.attrs.get("tilelang_pass_configs", {}), **_PASSES}
    copy = program.with_body(body).with_attr("tilelang_pass_configs", passes)
    copy.orig_func = program.orig_func  # which has the parameters' names
    return copy


@contextmanager
def phase() -> Iterator[None]:
    """The shared buffers that are allocated within it lose their contents at its end.

    Its copies must have landed by then, and a barrier must come before the next phase. Phases may
    nest. A buffer that belongs to none must be allocated before the first, and last used in one.
    """
    builder, first = Builder.current(), len(_shared_buffers())
    ended = _ENDED.setdefault(builder, set())
    with builder.with_frame(T.attr(0, _SCOPE, 0)):
        yield
        buffers = _shared_buffers()
        in_scope = [buffer for number, buffer in enumerate(buffers) if number not in ended]
        pointers = [T.access_ptr(buffer[(0,) * len(buffer.shape)], "r", 1) for buffer in in_scope]
        T.evaluate(T.call_extern("handle", "(void)sizeof", *pointers))
    ended.update(range(first, len(buffers)))


def _shared_buffers() -> list[Buffer]:
    """All that the kernel has allocated so far."""
    *_, root = T.KernelLaunchFrame.Current().frames
    return [buffer for buffer in root.alloc_buffers if buffer.scope() == "shared.dyn"]
