"""One call that puts our ops into a model of Hugging Face's transformers.

Each call is imported when it is first asked for. So a release of transformers that changes what one
of them builds on does not break the others.
"""

import importlib
from typing import TYPE_CHECKING, Any

from transformers.utils.versions import require_version

if TYPE_CHECKING:
    from cann_ops_tilelang.integrations.transformers._dsa.enable import enable_dsa
    from cann_ops_tilelang.integrations.transformers._mhc.enable import enable_mhc
    from cann_ops_tilelang.integrations.transformers._xattention.enable import enable_xattention

require_version("transformers>=5.27", "Install the `transformers` extra of cann-ops-tilelang.")

__all__ = ["enable_dsa", "enable_mhc", "enable_xattention"]

_MODULES = {
    "enable_dsa": "._dsa.enable",
    "enable_mhc": "._mhc.enable",
    "enable_xattention": "._xattention.enable",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
