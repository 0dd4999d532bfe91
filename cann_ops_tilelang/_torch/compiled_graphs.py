"""Keeps `torch.compile` from reusing a graph where it no longer holds.

Its guards, and the keys of its caches on disk, miss two things that such a graph depends on:

- This package's source. The key has an op's name, but the graph holds its backward pass too.
- The offsets of inputs that interleave in one buffer, if one of them is written. They are replaced
  by that buffer, and cut from it again at the offsets of the first call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang._jit.programs import PACKAGE, source_checksum


def note_call(written: Sequence[Tensor]) -> None:
    """For the fake of every op, with the tensors that it writes."""
    if torch._guards.TracingContext.try_get() is None:
        return
    from torch._dynamo.symbolic_convert import tls

    _set_cache_key()
    if written and (translator := getattr(tls, "current_tx", None)) is not None:
        finalizers = translator.output.register_finalizer_fns
        guard = next((each for each in finalizers if isinstance(each, _OffsetGuard)), None)
        if guard is None:
            translator.output.add_graph_finalizer(guard := _OffsetGuard())
        for tensor in written:
            guard.inputs_by_storage.setdefault(tensor.untyped_storage(), [])


class _OffsetGuard:
    """Dynamo calls it at the end of a graph, when all the inputs are known."""

    def __init__(self) -> None:
        self.inputs_by_storage: dict[torch.UntypedStorage, list[Any]] = {}  # the written ones

    def __call__(self, graph: Any) -> None:
        from torch._C._dynamo.guards import compute_overlapping_tensors
        from torch._dynamo.guards import GuardBuilder, install_guard
        from torch._dynamo.source import TensorProperty, TensorPropertySource

        for node in graph.graph.find_nodes(op="placeholder"):
            given = node.meta["grapharg"]
            if given.fake_tensor is not None and given.fake_tensor.layout == torch.strided:
                self.inputs_by_storage.get(given.fake_tensor.untyped_storage(), []).append(given)
        offsets = []
        for sharing in self.inputs_by_storage.values():
            if compute_overlapping_tensors([each.example for each in sharing], symbolic=False):
                for each in sharing:
                    offset = TensorPropertySource(each.source, TensorProperty.STORAGE_OFFSET)
                    install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
                    offsets.append(each.example.storage_offset())
        _set_cache_key(*offsets)


def _set_cache_key(*offsets: int) -> None:
    """This setting is Inductor's place for what a function's name does not tell of it."""
    from torch._inductor import config

    ours = {PACKAGE.name: repr((source_checksum(), offsets))}
    config.unsafe_marked_cacheable_functions = config.unsafe_marked_cacheable_functions | ours
