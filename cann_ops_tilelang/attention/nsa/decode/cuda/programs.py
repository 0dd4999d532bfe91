"""The CUDA kernels of a call with a cache. A long call also launches those of `native`."""

from functools import partial

from cann_ops_tilelang._jit.programs import Programs
from cann_ops_tilelang.attention.nsa.contract import DEFAULTS, Settings
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads


def extending(heads: Heads, settings: Settings, arch: str) -> Programs:
    from . import append, attend, choose_blocks, combine, write_entries

    return {
        "append_tokens": partial(append.append_program, heads, settings, arch),
        "write_entries": partial(write_entries.write_entries_program, heads, settings, arch),
        "attend_entries": partial(attend.attend_entries_program, heads, settings, arch),
        "choose_blocks": partial(choose_blocks.choose_step_blocks_program, heads, settings, arch),
        "attend_tokens": partial(attend.attend_tokens_program, heads, settings, arch),
        "combine_splits": partial(combine.combine_splits_program, heads.dim, heads.dtype, arch),
    }


def committing(kv_heads: int, dim: int, dtype: str, out_dtype: str, arch: str) -> Programs:
    from . import commit

    return {"commit": partial(commit.commit_program, kv_heads, dim, dtype, out_dtype, arch)}


def every(arch: str, dim: int = 128, **_: int) -> Programs:
    heads = Heads(kv=8, group=4, dim=dim, dtype="bfloat16")
    commit = committing(heads.kv, dim, heads.dtype, heads.dtype, arch)
    return extending(heads, DEFAULTS, arch) | commit
