"""How many clusters a GPU holds at once.

A cluster's SMs must lie in one GPC, and the sizes of those differ even between two cards of one
model. Only the driver knows them, and PyTorch does not pass the question on.
"""

import ctypes
from contextlib import ExitStack
from ctypes import byref, c_int, c_uint, c_void_p

# The driver answers for a given kernel. This one's shared memory leaves an SM to each CTA.
_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }"
_SHARED_BYTES = 200 * 1024

# From cuda.h.
_MAX_DYNAMIC_SHARED_SIZE_BYTES, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 8, 14
_CLUSTER_DIMENSION = 4


class _LaunchAttribute(ctypes.Structure):
    _fields_ = ("id", c_uint), ("padding", c_uint), ("value", c_uint * 16)


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


def resident_clusters(device: int, size: int) -> int:
    """Those of `size` CTAs that each fill an SM. It is 0 if the driver refuses that size."""
    driver = ctypes.CDLL("libcuda.so.1")
    context, module, kernel, count = c_void_p(), c_void_p(), c_void_p(), c_int()
    attribute = _LaunchAttribute(_CLUSTER_DIMENSION, 0, (size, 1, 1))
    launch = _LaunchConfig(
        (size, 1, 1), (32, 1, 1), _SHARED_BYTES, None, ctypes.pointer(attribute), 1
    )
    with ExitStack() as undo:
        if driver.cuDevicePrimaryCtxRetain(byref(context), device):
            return 0
        undo.callback(driver.cuDevicePrimaryCtxRelease_v2, device)
        if driver.cuCtxPushCurrent_v2(context):
            return 0
        undo.callback(driver.cuCtxPopCurrent_v2, byref(context))
        # It is never unloaded, since that would wait for the device.
        failed = (
            driver.cuModuleLoadData(byref(module), _EMPTY_KERNEL)
            or driver.cuModuleGetFunction(byref(kernel), module, b"empty")
            or driver.cuFuncSetAttribute(kernel, _MAX_DYNAMIC_SHARED_SIZE_BYTES, _SHARED_BYTES)
            or driver.cuFuncSetAttribute(kernel, _NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
            or driver.cuOccupancyMaxActiveClusters(byref(count), kernel, byref(launch))
        )
    return 0 if failed else count.value
