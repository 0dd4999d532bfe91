"""The two forks of FlashMLA that keep its Hopper kernels: SGLang's and vLLM's."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_ops_tilelang.attention.mla.formats import LATENT_DIM
from cann_ops_tilelang.bench.peers import installed

# A list's length must be a multiple of this.
_PICKS = 128
_DECODING_HEADS = (64, 128)


class Fork(NamedTuple):
    prefill: Callable[..., Any]
    decode: Callable[..., Any]
    new_schedule: Callable[..., Any]
    prefill_heads: tuple[int, ...]  # the numbers of heads that it has kernels for


def forks_for(q: Tensor, *list_lengths: int) -> list[Fork]:
    """Those that are installed. They run on Hopper and on the data centre's Blackwell."""
    if not q.is_cuda or any(length % _PICKS for length in list_lengths):
        return []
    major, _ = torch.cuda.get_device_capability(q.device)
    forks = [_sglangs(), _vllms(is_hopper=major == 9)] if major in (9, 10) else []
    return [fork for fork in forks if fork]


def _sglangs() -> Fork | None:
    """It calls the kernels for these caches "legacy"."""
    library = installed("flash_mla")
    if not (library and hasattr(library, "has_legacy") and library.has_legacy()):
        return None
    return Fork(
        prefill=functools.partial(library.flash_mla_sparse_fwd, use_legacy=True),
        decode=functools.partial(library.flash_mla_with_kvcache, use_legacy=True),
        new_schedule=library.get_mla_metadata,
        prefill_heads=_DECODING_HEADS,
    )


def _vllms(is_hopper: bool) -> Fork | None:
    if not (library := installed("vllm.third_party.flashmla.flash_mla_interface")):
        return None
    return Fork(
        prefill=library.flash_mla_sparse_fwd,
        decode=functools.partial(library.flash_mla_with_kvcache, is_fp8_kvcache=True),
        new_schedule=library.get_mla_metadata,
        prefill_heads=(8, 16, 32, *_DECODING_HEADS) if is_hopper else _DECODING_HEADS,
    )


def _padded(q: Tensor, sinks: Tensor | None, head_counts: tuple[int, ...]) -> tuple[Tensor, Any]:
    missing = min(count for count in head_counts if count >= q.shape[1]) - q.shape[1]
    pad = torch.nn.functional.pad
    return pad(q, (0, 0, 0, missing)), None if sinks is None else pad(sinks, (0, missing))


def prefill(
    fork: Fork, q: Tensor, kv: Tensor, softmax_scale: float, sinks: Tensor | None = None
) -> Callable[..., Tensor]:
    """From BF16 keys. A function of the lists and, optionally, their lengths."""
    (padded, sinks), keys = _padded(q, sinks, fork.prefill_heads), kv.view(-1, 1, kv.shape[-1])

    def attend(indices: Tensor, lengths: Tensor | None = None) -> Tensor:
        arguments = padded, keys, indices[:, None], softmax_scale
        out, *_ = fork.prefill(*arguments, attn_sink=sinks, topk_length=lengths)
        return out[:, : q.shape[1]]

    return attend


def decode(
    fork: Fork,
    q: Tensor,
    kv: Tensor,
    requests: int,
    softmax_scale: float,
    sinks: Tensor | None = None,
    extra: tuple[Tensor, Tensor] | None = None,
) -> Callable[..., Tensor]:
    """The same from quantised keys, with no use for lengths. `extra` is a second cache and list."""
    padded, sinks = _padded(q, sinks, _DECODING_HEADS)
    # The first call, which is never timed, fills this. An engine does so once for all its layers.
    schedule, _ = fork.new_schedule()

    def attend(indices: Tensor, lengths: Tensor | None = None) -> Tensor:
        out, _ = fork.decode(
            padded.unflatten(0, (requests, -1)),
            kv.unsqueeze(2),
            block_table=None,
            cache_seqlens=None,
            head_dim_v=LATENT_DIM,
            tile_scheduler_metadata=schedule,
            softmax_scale=softmax_scale,
            indices=indices.unflatten(0, (requests, -1)),
            attn_sink=sinks,
            extra_k_cache=extra and extra[0].unsqueeze(2),
            extra_indices_in_kvcache=extra and extra[1].unflatten(0, (requests, -1)),
        )
        return out.flatten(0, 1)[:, : q.shape[1]]

    return attend


def attention(
    fork: Fork, q: Tensor, kv: Tensor, requests: int, softmax_scale: float
) -> Callable[..., Tensor]:
    """Whichever of the two reads this cache. Padding the heads is not timed."""
    if kv.dtype == torch.bfloat16:
        return prefill(fork, q, kv, softmax_scale)
    return decode(fork, q, kv, requests, softmax_scale)
