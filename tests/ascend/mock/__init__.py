"""An Ascend machine for a child process: a CANN whose driver only takes notes, and a torch_npu.

Everything between an op and the driver is real: PyTorch's dispatcher, the launcher,
`tilelang.compile`, and the host code that TileLang generates. To run the NPU's own tests there,
with the CPU model doing the kernels' work:

    python -m tests.ascend.mock pytest -m npu tests/mhc
"""

import os
import shlex
import subprocess
from pathlib import Path

_HERE = Path(__file__).parent

_ENTRY_POINTS = """
[torch.backends]
torch_npu = torch_npu:_autoload
[torch_dynamo_backends]
npugraph_ex = torch._dynamo.backends.debugging:aot_eager
"""
_TOOLS = {
    # The "binary" is the source, so that the driver learns each kernel's signature.
    "bisheng": """
        if [ "$1" = --version ]; then echo "clang version 0 (mock)"; exit; fi
        shift $(($# - 3))
        for name in $MOCK_CANN_LACKS; do
            grep -q "$name" "$1" && echo "error: use of undeclared identifier '$name'" && exit 1
        done
        cp "$1" "$3"
    """,
    "ld.lld": 'shift $(($# - 3)); cp "$1" "$3"',
}


def install(folder, *, compute):
    """Returns the variables that a process needs. Without `compute`, kernels write nothing."""
    files = {
        "version.info": "Version=9.2.0\n",
        "torch_npu-0.dist-info/METADATA": "Name: torch_npu\nVersion: 0\n",
        "torch_npu-0.dist-info/entry_points.txt": _ENTRY_POINTS,
    } | {f"bin/{name}": f"#!/bin/sh\n{script}\n" for name, script in _TOOLS.items()}
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    driver = folder / "libascendcl.so"
    subprocess.run([*compiler, "-shared", "-fPIC", _HERE / "driver.cpp", "-o", driver], check=True)
    paths = [folder, _HERE, os.environ.get("PYTHONPATH")]
    return {
        "ASCEND_HOME_PATH": str(folder),
        "BISHENG_HOME": str(folder),
        "MOCK_NPU_COMPUTES": "1" * compute,
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "TILELANG_DEFAULT_TARGET": "auto",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
    }
