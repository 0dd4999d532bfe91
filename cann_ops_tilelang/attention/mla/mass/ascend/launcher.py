"""Launches `attention_mass`."""

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._sizes import chunks, even_share
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.mla.ascend import plan
from cann_ops_tilelang.attention.mla.ascend.lists import Lists
from cann_ops_tilelang.attention.mla.contract import query_dim

from . import programs


def attention_mass(
    mass: Tensor,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    lse: Tensor,
    softmax_scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    q_rope: Tensor | None,
) -> None:
    chip, (tokens, heads, _) = chip_of(q.device), q.shape
    kernels = chip.load(programs.mass, 64 if heads <= 64 else 128, query_dim(q, q_rope))
    if not indices.numel() or not kv.numel():
        mass.zero_()
        return

    lists = Lists(kernels, indices, offsets, kv, rope)
    chunk = even_share(tokens, plan.max_training_queries((lists.parts + 2) * lists.width, heads))
    for first, count in chunks(tokens, chunk):
        queries = slice(first, first + count)
        sums = chip.empty((count, lists.width), torch.float32)
        columns = chip.empty((count, lists.width), torch.uint32)
        places, lengths = lists.places(queries, columns)
        q_latent, q_rotary = plan.query_parts(q, q_rope, queries)
        kernels.mass(
            sums=sums,
            q=q_latent,
            q_rope=q_rotary,
            lse=as_aligned(lse[queries]),
            latent=lists.latent.by_place,
            rope=lists.rope.by_place,
            places=places,
            lengths=lengths,
            scale=softmax_scale,
        )
        kernels.spread(mass=mass[queries], sums=sums, columns=columns, lengths=lengths)
