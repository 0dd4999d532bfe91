"""What importing the package costs, and that DTensor works whichever is imported first."""

import subprocess
import sys

import pytest

from tests.levels import up_to_level

SLOW = "tilelang", "torch.distributed.tensor", "torch._dynamo", "sympy", "transformers"
HAS_A_RULE = """
import torch
from torch.distributed.tensor import DTensor

rules = DTensor._op_dispatcher.sharding_propagator.op_strategy_funcs
assert torch.ops.cann_ops_tilelang.hisa_indexer.default in rules
"""


def run(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_nothing_slow_is_imported():
    assert run(f"import sys, cann_ops_tilelang; print(*set({SLOW}) & set(sys.modules))") == ""


@pytest.mark.parametrize(
    "modules",
    up_to_level(
        ["torch.distributed.tensor, cann_ops_tilelang", "cann_ops_tilelang"],
        # These import DTensor while they are themselves only partly imported.
        ["cann_ops_tilelang, torch._dynamo"],
        [
            f"cann_ops_tilelang, torch.{name}"
            for name in (
                "distributed.fsdp",
                "nn.attention.flex_attention",
                "distributed.checkpoint",
                "distributed._functional_collectives",
                "distributed.pipelining",
                "distributed._tensor",
                "distributed.tensor.experimental",
                "distributed.tensor.parallel",
                "_inductor.compile_fx",
            )
        ],
    ),
)
def test_dtensor_knows_the_indexer(modules):
    run(f"import {modules}\n{HAS_A_RULE}")


def test_looking_for_dtensor_does_not_use_up_the_hook():
    look = "importlib.util.find_spec('torch.distributed.tensor')"
    run(f"import importlib.util, cann_ops_tilelang\n{look}\n{HAS_A_RULE}")
