"""Writes the entries that a call completes into the cache, after the compression's matmuls.

    k_compressed[sequence, entry] = rope(k_mapped[candidate] + k_mapped[0], entry * kernel_stride)
    v_compressed[sequence, entry] = v_mapped[candidate]

`append.py` describes the candidates. `k_mapped[0]` is the mapped `k_position`.
"""

import tilelang.language as T

from cann_ops_tilelang._cuda import VECTOR
from cann_ops_tilelang._cuda.primitives import materialize, pdl_wait
from cann_ops_tilelang._cuda.tiles import set_passes
from cann_ops_tilelang._jit.programs import Program
from cann_ops_tilelang.attention.nsa.contract import Settings
from cann_ops_tilelang.attention.nsa.cuda import rope
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.decode.contract import INFO_COLUMNS, POSITION, SEQUENCE

_THREADS = 64


def write_entries_program(heads: Heads, settings: Settings, arch: str) -> Program:
    candidates, sequences, entries = T.dynamic("candidates, sequences, entries")
    dim, dtype = heads.dim, heads.dtype

    @T.prim_func
    def nsa_write_entries(
        k_mapped: T.Tensor((heads.kv, candidates, dim), dtype),
        v_mapped: T.Tensor((heads.kv, candidates, dim), dtype),
        candidate_info: T.Tensor((candidates, INFO_COLUMNS), T.int32),
        k_compressed: T.Tensor((sequences, entries, heads.kv, dim), dtype),
        v_compressed: T.Tensor((sequences, entries, heads.kv, dim), dtype),
        has_rope: T.int32,
        log2_theta: T.float64,
    ) -> None:
        with T.Kernel(candidates, threads=_THREADS) as candidate:
            set_passes()
            pdl_wait(arch)
            sequence, entry = (
                materialize(candidate_info[candidate, i]) for i in (SEQUENCE, POSITION)
            )
            if entry >= 0:
                position = entry * settings.kernel_stride * has_rope
                rotation = rope.rotation_at(position, dim, log2_theta, 1.0)
                for head in rope.own_heads(heads.kv, dim, _THREADS):
                    if head < heads.kv:
                        pair = rope.load_pair(k_mapped, (head, candidate))
                        shift = rope.load_pair(k_mapped, (head, 0))
                        for side in (0, 1):
                            for i in T.unroll(VECTOR):  # rounded, as it is in training
                                pair[side, i] = T.cast(pair[side, i] + shift[side, i], dtype)
                        rope.store_rotated(pair, rotation, k_compressed, (sequence, entry, head))
                        rope.copy_pair(
                            v_mapped, (head, candidate), v_compressed, (sequence, entry, head)
                        )

    return nsa_write_entries
