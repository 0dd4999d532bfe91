"""FlashMLA as SGLang packages it, where the kernels for keys of 576 are the "legacy" ones."""

import importlib.util
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from cann_ops_tilelang.attention.mla.formats import KEY_DIM, LATENT_DIM, format_of

# It takes only multiples of these.
_HEADS, _PICKS = 64, 128


def flash_mla_for(q: Tensor, topk: int) -> ModuleType | None:
    """It runs on Hopper and on the data centre's Blackwell."""
    if not (q.is_cuda and topk % _PICKS == 0 and importlib.util.find_spec("flash_mla")):
        return None
    flash_mla = importlib.import_module("flash_mla")
    has_kernels = hasattr(flash_mla, "has_legacy") and flash_mla.has_legacy()
    major, _ = torch.cuda.get_device_capability(q.device)
    return flash_mla if has_kernels and major in (9, 10) else None


def attention(
    flash_mla: ModuleType, q: Tensor, kv: Tensor, requests: int, softmax_scale: float
) -> Callable[..., Tensor]:
    """A function of the lists and, optionally, their lengths. The heads are padded beforehand."""
    heads = q.shape[1]
    padded = torch.nn.functional.pad(q, (0, 0, 0, -heads % _HEADS))

    def prefill(indices: Tensor, lengths: Tensor | None = None) -> Tensor:
        arguments = padded, kv.view(-1, 1, KEY_DIM), indices[:, None], softmax_scale
        out, *_ = flash_mla.flash_mla_sparse_fwd(*arguments, topk_length=lengths, use_legacy=True)
        return out[:, :heads]

    # The first call, which is never timed, fills this. An engine does so once for all its layers.
    schedule, _ = flash_mla.get_mla_metadata()

    def decode(indices: Tensor, lengths: Tensor | None = None) -> Tensor:
        """With this cache its kernel takes no lengths."""
        out, _ = flash_mla.flash_mla_with_kvcache(
            padded.unflatten(0, (requests, -1)),
            kv.unsqueeze(2),
            block_table=None,
            cache_seqlens=None,
            head_dim_v=LATENT_DIM,
            tile_scheduler_metadata=schedule,
            softmax_scale=softmax_scale,
            indices=indices.unflatten(0, (requests, -1)),
            use_legacy=True,
        )
        return out.flatten(0, 1)[:, :heads]

    return decode if format_of(kv).quantized else prefill
