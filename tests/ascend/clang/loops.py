"""The vendor's rules for a vector function's parameters and loops, on clang's syntax tree.

Only a loop that keeps them becomes a hardware loop.
"""

import re

MAX_DEPTH = 4

_REFUSED = {"WhileStmt": "while", "DoStmt": "do", "SwitchStmt": "switch", "GotoStmt": "goto"}
_BRANCHES = {"IfStmt", "ConditionalOperator", "BreakStmt", "ContinueStmt", "ReturnStmt"}
_TRANSPARENT = {"ImplicitCastExpr", "CStyleCastExpr", "ParenExpr"}


def parameter_faults(function):
    for node in function["inner"]:
        if node["kind"] == "ParmVarDecl":
            kind = _type_of(node)
            is_scalar = not any(mark in kind for mark in ("*", "&", "Vector", "Mask"))
            if not (is_scalar or re.fullmatch(r"__ubuf__ \w+ \*", kind)):
                yield f"its parameter {node['name']} is neither a scalar nor a pointer into UB"


def loop_faults(node, depth=0):
    kind = node.get("kind")
    if kind in _REFUSED:
        yield f"it has a {_REFUSED[kind]} statement"
    if depth and (kind in _BRANCHES or node.get("opcode") in ("&&", "||")):
        yield "a loop has a branch inside"
    if kind == "ForStmt":
        depth += 1
        yield from _header_faults(node)
        if depth > MAX_DEPTH:
            yield f"loops are nested more than {MAX_DEPTH} deep"
    for child in node.get("inner", ()):
        yield from loop_faults(child, depth)


def loop_depths(node, depth=0):
    """One for each loop."""
    if node.get("kind") == "ForStmt":
        depth += 1
        yield depth
    for child in node.get("inner", ()):
        yield from loop_depths(child, depth)


def _header_faults(loop):
    start, _, _, step, _ = loop["inner"]
    counter = start["inner"][0] if start.get("kind") == "DeclStmt" else None
    if counter is None or _type_of(counter) != "unsigned short":
        yield "a loop's counter is not a uint16_t of its own"
    elif _unwrapped(counter["inner"][0]).get("value") != "0":
        yield "a loop does not start at 0"
    if step.get("opcode") != "++":
        yield "a loop does not step by 1"


def _type_of(declaration):
    return declaration["type"].get("desugaredQualType", declaration["type"]["qualType"])


def _unwrapped(expression):
    while expression["kind"] in _TRANSPARENT:
        (expression,) = expression["inner"]
    return expression
