"""Where the shared buffers of a kernel with phases come to lie. No GPU is needed."""

import itertools
import re

import tilelang.language as T

from cann_ops_tilelang._cuda import HOPPER, compiler, overlay


def test_only_buffers_of_different_phases_share_memory():
    @overlay.enabled
    @T.prim_func
    def kernel(x: T.Tensor((256,), T.int32), trips: T.int32):
        with T.Kernel(1, threads=256):
            thread = T.get_thread_binding()
            kept = T.alloc_shared((256,), T.int32)
            for _ in T.serial(trips):
                x[thread] += kept[255 - thread]
                kept[thread] = x[thread]
                with overlay.phase():
                    early = T.alloc_shared((256,), T.int32)
                    early[thread] = x[thread]
                    loaded = early[255 - thread]
                    late = T.alloc_shared((256,), T.int32)
                    late[thread] = loaded
                    x[thread] = late[255 - thread]
                with overlay.phase():
                    other = T.alloc_shared((512,), T.int32)
                    other[thread] = x[thread]
                    x[thread] = other[255 - thread]

    found = re.findall(r"void\* (\w+) = .*buf_dyn_shmem \+ (\d+)", compiler.source(kernel, HOPPER))
    offsets = {name: int(offset) for name, offset in found}
    for a, b in itertools.combinations(("kept", "early", "late"), 2):
        assert abs(offsets[a] - offsets[b]) >= 1024
    assert offsets["kept"] + 1024 <= offsets["other"] == min(offsets["early"], offsets["late"])
