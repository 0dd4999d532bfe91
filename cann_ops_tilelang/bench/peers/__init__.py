"""What a workload is timed against: other libraries, and plain PyTorch."""

import importlib
from types import ModuleType


def installed(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None
