"""Opens the tensor files that users give to a command."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from cann_ops_tilelang._errors import UserError


def load_dictionary(path: Path) -> Mapping[str, Any]:
    """What `torch.save` wrote, on the CPU wherever it was saved. No code in the file is run."""
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise UserError(
                f"cannot load {path}: it is cut short, was not written by torch.save, or holds "
                f"objects other than tensors and plain values ({type(error).__name__})"
            ) from error
    if not isinstance(saved, Mapping):
        raise UserError(f"{path} must hold a dictionary of tensors, got {type(saved).__name__}")
    return saved
