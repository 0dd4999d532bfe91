"""Tensors on `npu`, whose operators are the CPU's on the same memory, less what a 950 lacks."""

import ctypes

import torch
from torch.utils._pytree import tree_leaves, tree_map

_aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_LIBRARIES = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")

# These touch no memory, so the CPU's kernels serve any device.
_VIEWS = "as_strided", "view", "_reshape_alias", "unfold", "set_.source_Storage_storage_offset"
_DLPACK_NPU = 12

# The conversions of FP8 that aclnnInplaceCopy lists. Copies are all that FP8 may be used in here.
_E4M3, _E5M2, _E8M0 = _FP8 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
_CONVERSIONS = {(torch.float32, _E4M3), (torch.float32, _E5M2)} | {
    (narrow, wide)
    for narrow in (_E4M3, _E5M2)
    for wide in (torch.float, torch.bfloat16, torch.half)
}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of DLPack's."""

    _fields_ = ("data", ctypes.c_void_p), ("device_type", ctypes.c_int), ("device", ctypes.c_int)


def _empty_strided(size, stride, dtype=None, device=None, **_):
    if dtype == torch.float64:
        raise RuntimeError("an NPU has no FP64: torch_npu would substitute FP32")
    like = torch.empty_strided(size, stride, dtype=dtype, device="meta")
    memory = torch.full((like.untyped_storage().nbytes() + 8 & ~7,), 0xFF, dtype=torch.uint8)
    capsule = torch._C._to_dlpack(memory.view(like.dtype))
    header = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    header.device_type = _DLPACK_NPU
    header.device = torch.npu.current_device() if device.index is None else device.index
    flat = torch._C._from_dlpack(capsule)
    return flat.set_(flat.untyped_storage(), 0, size, stride)


def _empty(size, memory_format=None, **options):
    like = torch.empty(size, device="meta", memory_format=memory_format)
    return _empty_strided(size, like.stride(), **options)


def _set(tensor, source):
    if isinstance(source, torch.Tensor):
        return tensor.set_(source.untyped_storage(), *_geometry(source))
    return tensor.set_(source, 0, [source.nbytes() // tensor.itemsize], [1])


def _resize(tensor, size, memory_format=None):
    return tensor if tensor.shape == tuple(size) else _set(tensor, tensor.new_empty(size))


def _geometry(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _is_npu(value):
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def on_host(value):
    """An NPU's tensor as the CPU's, in the same memory."""
    if not _is_npu(value):
        return torch.device("cpu") if isinstance(value, torch.device) else value
    if not value.numel():  # it may be an `out`, which must be able to grow
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
    storage = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    return torch.empty(0, dtype=value.dtype).set_(storage, *_geometry(value))


def _copy(target, source, non_blocking=False):
    dtypes = source.dtype, target.dtype
    if source.dtype != target.dtype and set(dtypes) & set(_FP8) and dtypes not in _CONVERSIONS:
        raise RuntimeError("an NPU can't convert {} to {}".format(*dtypes))
    on_host(target).copy_(on_host(source))
    return target


def _on_the_cpu(op, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    device = next(filter(_is_npu, tensors), None)
    device = kwargs["device"] if device is None else device.device
    if any(tensor.dtype in _FP8 for tensor in tensors):
        raise RuntimeError(f"an NPU may lack {op} for FP8")
    # Indices may be on the CPU, as on any accelerator.
    placed = tensors[:1] if op.__name__.startswith(("index.", "_index_put_impl_")) else tensors
    if any(tensor.device != device and tensor.dim() for tensor in placed):
        raise RuntimeError(f"{op} got tensors on {[str(tensor.device) for tensor in tensors]}")

    hosts = {id(tensor): on_host(tensor) for tensor in tensors}
    given = {id(hosts[id(tensor)]): tensor for tensor in tensors}

    def there(value):
        return hosts.get(id(value), on_host(value))

    def back(value):
        if not isinstance(value, torch.Tensor):
            return value
        if (tensor := given.get(id(value))) is None:
            return value.to(device)
        return tensor if tensor.shape == value.shape else _set(tensor, value.to(device))

    # The packet, as a Python number may have come for a tensor.
    return tree_map(back, op.overloadpacket(*tree_map(there, args), **tree_map(there, kwargs)))


def _restore(storage, location):
    if location.startswith("npu"):
        return torch.empty(0, dtype=torch.uint8).set_(storage).to(location).untyped_storage()
    return None


class _Generator(torch.Generator):
    """The CPU's, under any device's name."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.named = torch.device(device)
        return generator

    device = property(lambda self: self.named)


def register():
    everything, aten = _LIBRARIES
    everything.fallback(_on_the_cpu, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    kernels = {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "copy_": _copy,
        "resize_": _resize,
        "set_.source_Tensor": _set,
        "set_.source_Storage": _set,
    }
    for name in _VIEWS:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(_aten, packet), overload or "default")
        kernels[name] = lambda *args, op=op: op.redispatch(_CPU, *args)
    for name, kernel in kernels.items():
        aten.impl(name, kernel, "PrivateUse1")
    torch.serialization.register_package(0, lambda storage: None, _restore)
    torch.Generator = _Generator
