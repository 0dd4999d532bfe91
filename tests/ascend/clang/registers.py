"""How many registers a vector function holds at once, from its LLVM IR.

The instructions are taken in the order of the source. The chip's compiler may reorder them, so its
own count may differ either way.
"""

import re
from typing import NamedTuple

# The types that `bisheng.h` gives them.
VECTOR, MASK = "ptr addrspace(100)", "ptr addrspace(101)"

_VALUE = r"%[\w.]+"


class Block(NamedTuple):
    steps: list  # for each instruction, the set of values that it defines, and those that it reads
    incoming: dict  # what its phis read, by the block that they come from
    successors: list


def most_live(body, kind):
    """`body` is the IR between a function's braces, and `kind` is `VECTOR` or `MASK`."""
    defined = rf"({_VALUE}) = (?:tail call|call|phi|freeze|select i1 \S+) {re.escape(kind)}"
    blocks = _blocks(body, set(re.findall(defined, body)))
    live_in, most, changed = {name: set() for name in blocks}, 0, True
    while changed:
        changed = False
        for name, block in reversed(blocks.items()):
            live = set()
            for successor in block.successors:
                live |= live_in[successor] | blocks[successor].incoming.get(name, set())
            for written, read in reversed(block.steps):
                most = max(most, len(live | written))
                live = live - written | read
            changed |= live != live_in[name]
            live_in[name] = live
    return most


def _blocks(body, registers):
    """By label. The first has none, but a phi may name it."""
    parts = re.split(r"(?m)^([\w.]+):.*$", body)
    labels = [f"%{label}" for label in parts[1::2]]
    sources = set(re.findall(rf"\[ [^\]]*, ({_VALUE}) \]", body))
    first = next(iter(sources - set(labels)), "")
    blocks = {}
    for label, text in zip([first, *labels], parts[::2], strict=True):
        block = blocks[label] = Block([], {}, re.findall(rf"label ({_VALUE})", text))
        for line in text.splitlines():
            result, _, operands = line.rpartition(" = ")
            if operands.startswith("phi "):
                for value, source in re.findall(rf"\[ ({_VALUE}), ({_VALUE}) \]", operands):
                    block.incoming.setdefault(source, set()).update({value} & registers)
                operands = ""
            read = set(re.findall(_VALUE, operands)) & registers
            block.steps.append(({result.strip()} & registers, read))
    return blocks
