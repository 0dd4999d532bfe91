"""The plugin that serves DeepSeek-V3.2 and GLM-5 in vLLM: ``--attention-backend CANN_SPARSE_MLA``.

vLLM calls `register` in each of its processes, whichever back end is chosen. So all that depends on
vLLM's models is imported only when it asks for `Backend`.

    _config.py      at start-up: the settings, and what is refused
    _metadata.py    in each step: what vLLM's batch means to the ops
    _indexer.py     in a layer with an indexer: its cache, and the picks
    _queries.py     that indexer's queries
    _portable.py    that indexer in the model that vLLM has for any device
    _attention.py   in every layer: sparse MLA on those picks
    _patches.py     the steps for which vLLM has no extension point
"""

import logging
from typing import Any

NAME = "CANN_SPARSE_MLA"
_RELEASE = "0.36"


def register() -> None:
    """The entry point."""
    mismatch = _release_mismatch()
    try:
        from vllm.v1.attention.backends.registry import register_backend

        register_backend(NAME, f"{__name__}.Backend")
    except Exception:
        if mismatch is None:
            raise
        # This release can't learn the name, so it will refuse it without asking us.
        logging.getLogger(__name__).warning(mismatch)
    if mismatch is None:
        from cann_ops_tilelang.integrations.vllm._patches import check_configs

        check_configs()


def __getattr__(name: str) -> Any:
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if mismatch := _release_mismatch():
        raise ImportError(mismatch)
    from cann_ops_tilelang.integrations.vllm._attention import Backend

    return Backend


def _release_mismatch() -> str | None:
    from vllm import __version__

    if __version__.startswith(f"{_RELEASE}."):
        return None
    return f"The attention back end {NAME} needs vLLM {_RELEASE}, but this is vLLM {__version__}"
