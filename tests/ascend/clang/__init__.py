"""What a stock clang can check of AscendC, and the CPU model can't.

To see each listed kernel's registers and loops, or to check it against CANN's own headers:

    python -m tests.ascend.clang [--headers FOLDER]
"""

import re
from typing import NamedTuple

import pytest

from tests.ascend.clang import compiler, loops, registers

LIMITS = {"vector": 32, "mask": 8}
_KINDS = {"vector": registers.VECTOR, "mask": registers.MASK}

needed = pytest.mark.skipif(not compiler.find(), reason=compiler.NEEDS_CLANG)


class Findings(NamedTuple):
    faults: list
    registers: dict  # the most of each kind that any vector function holds at once
    loop_depths: list


def check(source):
    try:
        ir, functions = compiler.llvm_ir(source), compiler.vector_functions(source)
    except compiler.CompileError as error:
        return Findings(list(error.args), {}, [])
    bodies = dict(re.findall(r"(?ms)^define [^@]*@(\w+)\(.*?\{$(.*?)^\}$", ir))
    faults, most = [], dict.fromkeys(LIMITS, 0)
    # TileLang casts nearly every pointer, so a wrong memory is seldom an error of types.
    if "addrspacecast" in ir:
        faults.append("a pointer is cast to another memory")
    assert len(functions) == source.count("__simd_vf__")
    for function in functions:
        body = bodies.pop(function["mangledName"])
        found = [*loops.parameter_faults(function), *loops.loop_faults(function), *_ir_faults(body)]
        for kind, limit in LIMITS.items():
            count = registers.most_live(body, _KINDS[kind])
            most[kind] = max(most[kind], count)
            if count > limit:
                found.append(f"it holds {count} {kind} registers at once, but there are {limit}")
        faults += [f"{function['name']}: {fault}" for fault in dict.fromkeys(found)]
    if any("vector_instruction" in body for body in bodies.values()):
        faults.append("a vector instruction stands outside a vector function")
    return Findings(faults, most, [n for each in functions for n in loops.loop_depths(each)])


def _ir_faults(body):
    # Either would also hide registers from the count.
    if re.search(r"= (alloca|ptrtoint|inttoptr) ", body):
        yield "a register's address is taken, as by an index that is not a constant"
    for callee in re.findall(r"call [^@\n]*@([\w.]+)", body):
        if "vector_instruction" not in callee and not callee.startswith("llvm."):
            yield f"it calls {callee}, which is no vector instruction"
