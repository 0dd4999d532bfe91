"""Launches the backward pass."""

import torch
from torch import Tensor

from cann_ops_tilelang._ascend.chip import chip_of
from cann_ops_tilelang._ascend.sparse.backward.exchange import GROUP
from cann_ops_tilelang._sizes import ceil_div, chunks, even_share
from cann_ops_tilelang._torch.autograd import refuse_if_deterministic
from cann_ops_tilelang._torch.layouts import as_aligned
from cann_ops_tilelang.attention.mla.contract import LSE, query_dim
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, ROPE_DIM
from cann_ops_tilelang.attention.mla.two_lists import gradients_to_fill, lists_to_walk

from . import plan, programs
from .factors import FACTORS, GRAD_SINK
from .lists import BothLists


def sparse_mla_backward(
    grad_q: Tensor,
    grad_kv: Tensor,
    grad_rope: Tensor,
    grad_sinks: Tensor,
    grad_q_rope: Tensor,
    grad_extra_kv: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    softmax_scale: float,
    rope: Tensor | None,
    offsets: Tensor | None,
    sinks: Tensor | None,
    q_rope: Tensor | None,
    extra_kv: Tensor | None,
    extra_indices: Tensor | None,
    out: Tensor,
    statistics: Tensor,
    key_gradients: bool,
) -> None:
    if key_gradients:
        refuse_if_deterministic("the gradient of sparse_mla's keys on Ascend")
    chip, (tokens, heads, _), dim = chip_of(q.device), q.shape, query_dim(q, q_rope)
    kernels = chip.load(programs.backward, dim, extra_kv is not None)
    walked = lists_to_walk(kv, indices, offsets, extra_kv, extra_indices)
    of_caches = gradients_to_fill(walked, grad_kv, grad_extra_kv)
    if not walked:
        for gradient in (grad_q, grad_rope, grad_sinks, grad_q_rope):
            gradient.zero_()
        return

    lists = BothLists(kernels, walked, rope, extra_kv is not None)
    chunk = even_share(tokens, plan.max_training_queries(lists.words(more_parts=1), heads))
    grad_keys = q.new_zeros(
        (walked[-1].slots.stop if key_gradients else 1, dim), dtype=torch.float32
    )
    grad_sinks.zero_()
    for first, count in chunks(tokens, chunk):
        queries = slice(first, first + count)
        grad_chunk = as_aligned(grad_out[queries])
        factors = chip.empty((count, FACTORS, ceil_div(heads, GROUP) * GROUP), torch.float32)
        stand_in = statistics[LSE, queries]  # a kernel can't take None
        kernels.factors(
            factors=factors,
            out=out[queries],
            grad_out=grad_chunk,
            statistics=statistics[:, queries],
            grad_lse=stand_in if grad_lse is None else as_aligned(grad_lse[queries]),
            has_grad_lse=int(grad_lse is not None),
            sinks=stand_in[0] if sinks is None else as_aligned(sinks),
            has_sinks=int(sinks is not None),
            scale=softmax_scale,
        )
        places, lengths, extra_places, extra_lengths = lists.places(queries)
        slots, extra_slots = (
            lists.slots(queries, places, extra_places) if key_gradients else (places, extra_places)
        )
        q_latent, q_rotary = plan.query_parts(q, q_rope, queries)
        kernels.gradients(
            grad_q=grad_q[queries, :, :LATENT_DIM],
            grad_q_rope=(grad_q if q_rope is None else grad_q_rope)[queries, :, -ROPE_DIM:],
            grad_keys=grad_keys,
            q=q_latent,
            q_rope=q_rotary,
            grad_out=grad_chunk,
            factors=factors,
            latent=lists.first.latent.by_place,
            rope=lists.first.rope.by_place,
            places=places,
            slots=slots,
            lengths=lengths,
            extra_kv=lists.second.latent.by_place,
            extra_places=extra_places,
            extra_slots=extra_slots,
            extra_lengths=extra_lengths,
            first_extra=walked[-1].slots.start,
            key_gradients=int(key_gradients),
            scale=softmax_scale,
        )
        if sinks is not None:
            grad_sinks += factors[:, GRAD_SINK, :heads].sum(0)

    if key_gradients:
        for gradient, own in of_caches:
            rows, used = gradient.flatten(0, -2), min(dim, kv.shape[-1])
            rows[:, :used], rows[:, used:] = grad_keys[own, :used], 0
        if rope is not None:
            grad_rope.flatten(0, -2).copy_(grad_keys[:, LATENT_DIM:])
