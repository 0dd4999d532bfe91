"""Which part of the package may use which."""

import ast
import importlib.util
import re

from cann_ops_tilelang._jit.programs import PACKAGE

SHARED = "_torch", "_jit", "_cuda", "_ascend"
OPS = (
    "attention.compressor",
    "attention.hisa",
    "attention.indexer_loss",
    "attention.mla",
    "attention.norm_rope",
    "attention.nsa",
    "attention.xattention",
    "mhc",
    "quantize",
)

# By their dotted names within the package.
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module):
    """Full names. Those within the package are given without its name."""
    parent = f"{PACKAGE.name}.{module}".rpartition(".")[0]
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), parent)
            for each in node.names:
                yield f"{source}.{each.name}".removeprefix(f"{PACKAGE.name}.")


IMPORTS = [(module, name) for module in MODULES for name in imports_of(module)]


def op_of(name):
    return next((op for op in OPS if name.startswith(f"{op}.")), None)


def test_what_is_shared_imports_no_op():
    assert not [each for each in IMPORTS if each[0].startswith(SHARED) and op_of(each[1])]


def test_no_op_imports_the_kernels_of_another():
    assert not [
        (module, name)
        for module, name in IMPORTS
        if op_of(module) and op_of(name) not in (None, op_of(module))
        if {"cuda", "ascend"} & set(name.split("."))
    ]


def test_the_private_names_of_pytorch_stay_in_one_folder():
    attributes = [
        (module, ast.unparse(node))
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
    ]
    users = {
        module.partition(".")[0]
        for module, name in IMPORTS + attributes
        if re.match(r"torch(\.\w+)*\._(?!_)", name)
    }
    assert users == {"_torch"}
