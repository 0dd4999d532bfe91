"""What importing the package costs, and what can't break it."""

import subprocess
import sys

import pytest

SLOW = "tilelang", "torch.distributed.tensor", "torch._dynamo", "sympy", "transformers"


def run(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_nothing_slow_is_imported_and_later_imports_are_not_watched():
    run(f"""
import sys, torch
finders = list(sys.meta_path)
import cann_ops_tilelang
assert not set({SLOW}) & set(sys.modules)
assert sys.meta_path == finders
""")


def test_a_pytorch_without_our_private_names_still_runs_eagerly_and_refuses_unchecked_traces():
    run("""
import pytest, torch, torch._dynamo
del torch._C._dynamo.eval_frame._FrameExecStrategy
del torch._subclasses.functional_tensor.FunctionalTensorMode
from cann_ops_tilelang import store_mla_kv

def write(device):
    cache = torch.zeros(4, 512, dtype=torch.bfloat16, device=device)
    store_mla_kv(cache[:1] + 1, None, cache, torch.tensor([2], device=device))
    return cache

assert write("cpu")[:, 0].tolist() == [0, 0, 1, 0]
with pytest.raises(RuntimeError, match="can't be traced with PyTorch"):
    write("meta")
""")


@pytest.mark.parametrize(
    ("missing", "broken", "working"),
    [
        ("distributed.fsdp", "enable_dsa", "enable_xattention"),
        ("generation.continuous_batching", "enable_xattention", "enable_dsa"),
    ],
)
def test_what_transformers_takes_from_one_integration_leaves_the_other(missing, broken, working):
    run(f"""
import pytest, sys, transformers.modeling_utils, transformers.generation.utils
sys.modules["transformers.{missing}"] = None
from cann_ops_tilelang.integrations.transformers import {working}
with pytest.raises(ImportError, match="{missing}"):
    from cann_ops_tilelang.integrations.transformers import {broken}
""")
