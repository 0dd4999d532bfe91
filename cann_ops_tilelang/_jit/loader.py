"""The one way in which a launcher gets its kernels, on a GPU, an NPU or the NPU's model."""

import abc
import functools
import inspect
from collections.abc import Callable, Hashable
from pathlib import Path
from types import SimpleNamespace

from cann_ops_tilelang._jit.launch import EntryPoint, by_name, check_launches
from cann_ops_tilelang._jit.programs import Programs

Listing = Callable[..., Programs]  # a function of a `programs.py`
Kernels = SimpleNamespace  # with a `launch.Kernel` for each program of a list


class Loader(abc.ABC):
    def __init__(self) -> None:
        self.load = functools.cache(self._load)

    def _load(self, listing: Listing, *settings: Hashable) -> Kernels:
        """The kernels of one list, which are launched from the folder of its `programs.py`.

        Raises:
            TypeError: A launch in that folder has a wrong name, or lacks one.
        """
        entry_points = self.entry_points(listing, settings)
        check_launches(Path(inspect.getfile(listing)).parent, entry_points)
        return Kernels(**{name: by_name(name, each) for name, each in entry_points.items()})

    @abc.abstractmethod
    def entry_points(
        self, listing: Listing, settings: tuple[Hashable, ...]
    ) -> dict[str, EntryPoint]:
        """Compile the list for this device, or find it on disk."""
