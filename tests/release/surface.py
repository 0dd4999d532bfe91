"""Describes what the package offers, through its public names alone.

To pin a release, run this file with that release installed: `python surface.py FOLDER`.
"""

import argparse
import contextlib
import importlib
import inspect
import json
import sys
from pathlib import Path
from unittest import mock

import torch

from cann_ops_tilelang import NativeSparseAttention, __version__, cli, testing, traffic

PACKAGE = "cann_ops_tilelang"
MODULES = (
    "",
    ".attention.nsa",
    ".attention.xattention",
    ".integrations.transformers",
    ".traffic",
    ".testing",
)


def signatures():
    """For each public name, what it takes and, for an op, returns. Empty if it is not called."""
    found = {f"{PACKAGE}.__version__": _signature(__version__)}
    for module in (importlib.import_module(PACKAGE + suffix) for suffix in MODULES):
        for name in module.__all__:
            found[f"{module.__name__}.{name}"] = _signature(getattr(module, name))
    # Only `new_cache` can make one: its constructor takes a private type.
    found[f"{PACKAGE}.attention.nsa.NSACache"] = ""

    for owner, instance in _instances().items():
        inherited = dir(torch.nn.Module()) if isinstance(instance, torch.nn.Module) else []
        for name in dir(instance):
            if not name.startswith("_") and (name == "forward" or name not in inherited):
                found[f"{PACKAGE}.{owner}.{name}"] = _signature(getattr(instance, name))
    for name in ("build", "entry_points", "l2_bytes", "load", "poison"):  # for the launchers
        found.pop(f"{PACKAGE}.testing.ascend_model[model].{name}", None)

    for schema in sorted(map(str, torch._C._jit_get_all_schemas())):
        namespace, _, name = schema.partition("(")[0].partition("::")
        if namespace == PACKAGE and not name.startswith("_"):
            found[f"torch.ops.{PACKAGE}.{name}"] = schema[schema.index("(") :]
    return found


def _instances():
    """One of each class that users are handed, since `__init__` makes most attributes."""
    layer, plan = NativeSparseAttention(8, 2, 1, 64), traffic.plan_matmul(8, 131_072, 8192, 8192)
    with testing.ascend_model() as model:
        return {
            "NativeSparseAttention": layer,
            "attention.nsa.NSACache": layer.new_cache(1, 16),
            "traffic.Chip": traffic.ASCEND_950PR,
            "traffic.MatmulPlan": plan,
            "traffic.SplitResident": plan.split_resident,
            "testing.ascend_model[model]": model,
        }


def _signature(value):
    if not (inspect.isroutine(value) or inspect.isclass(value)):
        return ""
    if inspect.isclass(value) and issubclass(value, Exception):
        return ""
    parameters = inspect.signature(value).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return str(bare).replace(repr(traffic.ASCEND_950PR), "ASCEND_950PR")


def flags():
    """For each command's flags, and its positionals by number, how they are parsed."""
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse_args, contextlib.suppress(SystemExit):
        cli.main([])
    parser = parse_args.call_args.args[0]
    return dict(_flags(parser, parser.prog))


def _flags(parser, command):
    positionals = 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _flags(subparser, f"{command} {name}")
            continue
        positionals += not action.option_strings
        described = {
            "action": type(action).__name__.strip("_").removesuffix("Action"),
            "type": action.type and action.type.__name__,
            "nargs": action.nargs,
            "required": action.required and action.nargs not in ("?", "*"),
            "default": action.default.name if isinstance(action.default, Path) else action.default,
            "choices": action.choices and list(action.choices),
        }
        for name in action.option_strings or [f"#{positionals}"]:
            yield f"{command} {name}", json.loads(json.dumps(described))


def save(folder):
    lines = [f"{name}{signature}\n" for name, signature in signatures().items()]
    (folder / "signatures.txt").write_text("".join(lines))
    lines = [f"  {json.dumps(name)}: {json.dumps(flag)}" for name, flag in flags().items()]
    (folder / "flags.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(folder):
    lines = (folder / "signatures.txt").read_text().splitlines()
    pinned = {name: bracket + rest for name, bracket, rest in (x.partition("(") for x in lines)}
    return pinned, json.loads((folder / "flags.json").read_text())


if __name__ == "__main__":
    save(Path(sys.argv[1]))
