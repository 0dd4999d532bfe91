"""The files that users give to a command, to read or to write."""

import contextlib
import importlib.util
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import torch

from cann_ops_tilelang._errors import UserError, is_out_of_memory

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def load_dictionary(path: Path) -> Mapping[str, Any]:
    """What `torch.save` wrote, on the CPU wherever it was saved. No code in the file is run."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    with file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can raise nearly anything
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"cannot load {path}: it is cut short, was not written by torch.save, or holds "
                f"objects other than tensors and plain values ({type(error).__name__})"
            ) from error
    if not isinstance(saved, Mapping):
        raise UserError(f"{path} must hold a dictionary of tensors, got {type(saved).__name__}")
    return saved


def check_destinations(
    inputs: Mapping[Path, str], plot: Path | None, output: Path | None = None
) -> None:
    """Before the run, rather than after it. `inputs` names the argument that gave each."""
    taken = {path.resolve(): argument for path, argument in inputs.items()}
    for flag, path in (("--output", output), ("--plot", plot)):
        if path is None:
            continue
        if path.is_dir() or not path.parent.is_dir():
            raise UserError(f"{flag} must be a file in a folder that exists, got {path}")
        if (other := taken.setdefault(path.resolve(), flag)) != flag:
            raise UserError(f"{flag} would overwrite {path}, the file of {other}")
    if plot:
        if importlib.util.find_spec("matplotlib") is None:
            raise UserError("--plot needs matplotlib: pip install matplotlib")
        from cann_ops_tilelang.bench.plot import formats

        if plot.suffix[1:].lower() not in formats():
            raise UserError(f"--plot must end in {', '.join(formats())}, got {plot}")


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. Until then, `path` stays as it is."""
    try:
        if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout
            with path.open("wb") as file:
                yield file
            return
        target = path.resolve()  # a link stays a link
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError("it is read-only")
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
            draft = Path(folder, target.name)
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error


def save_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def save_figure(path: Path, figure: "Figure") -> None:
    with atomic_write(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=120)
