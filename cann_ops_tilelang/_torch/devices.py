"""The devices that the commands can run on."""

import platform

import torch

from cann_ops_tilelang._errors import UserError

# Best first.
KINDS = ("npu", "cuda", "cpu")


def pick(kind: str | None) -> torch.device:
    """A device of that kind, or the best one present."""
    if kind is None:
        return torch.device(next(filter(_is_present, KINDS)))
    if not _is_present(kind):
        raise UserError(f"--device {kind}: PyTorch {torch.__version__} sees no such device here")
    return torch.device(kind)


def name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return torch.get_device_module(device).get_device_name(device)


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def _is_present(kind: str) -> bool:
    # An installed torch_npu adds `torch.npu` when torch is imported.
    return hasattr(torch, kind) and getattr(torch, kind).is_available()
