"""torch_npu's indexer, loss, sparse attention and mHC. Copies into its layouts are not timed."""

import functools
import importlib
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cann_ops_tilelang.attention.hisa.paged.cache import views
from cann_ops_tilelang.attention.mla.formats import LATENT_DIM, ROPE_DIM

INDEXER, ATTENTION = "npu_quant_lightning_indexer", "npu_sparse_flash_attention"
ATTENTION_GRADIENTS = "npu_sparse_flash_attention_grad"
INDEXER_LOSS = "npu_sparse_lightning_indexer_grad_kl_loss"
MHC_PRE = "npu_mhc_pre"

# What its indexer takes on a 950.
_HEADS, _DIM, _MOST_PICKS = (8, 16, 24, 32, 64), 128, 2048

_UNMASKED, _CAUSAL = 0, 3  # `sparse_mode`
_SCALE_FOR_EACH_VECTOR = 0  # `query_quant_mode` and `key_quant_mode`
_VALUES_ARE_THE_LATENT = 2  # `attention_mode`


def indexer_takes(heads: int, dim: int, topk: int) -> bool:
    return heads in _HEADS and dim == _DIM and topk <= _MOST_PICKS


def indexer(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    context_lens: Tensor,
    topk: int,
) -> Callable[[], Tensor]:
    """It is exact, and a request's queries must be its last tokens. Its picks are not sorted."""
    keys, scales = (part.contiguous().unsqueeze(2) for part in views(cache, None))
    query_ends = cu_seqlens_q[1:].clone()
    call = functools.partial(
        getattr(importlib.import_module("torch_npu"), INDEXER),
        q,
        keys.view(torch.float8_e4m3fn),
        weights.bfloat16(),
        query_dequant_scale=torch.ones_like(weights),
        key_dequant_scale=scales,
        query_quant_mode=_SCALE_FOR_EACH_VECTOR,
        key_quant_mode=_SCALE_FOR_EACH_VECTOR,
        actual_seq_lengths_query=query_ends,
        actual_seq_lengths_key=context_lens[query_ends.long() - 1],
        block_table=block_table,
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=topk,
        sparse_mode=_CAUSAL,
    )
    return lambda: call()[:, 0]


def attention(
    q: Tensor, kv: Tensor, positions: Tensor, block_table: Tensor, keys: int, softmax_scale: float
) -> Callable[[], Tensor]:
    """Each request has `keys` keys, and as many queries as any other. It reads only BF16."""
    (q_latent, q_rope), (latent, rope) = _split(q), _split(kv.unsqueeze(2))
    requests = torch.arange(1, len(block_table) + 1, dtype=torch.int32, device=q.device)
    call = functools.partial(
        getattr(importlib.import_module("torch_npu"), ATTENTION),
        q_latent,
        latent,
        latent,
        positions[:, None],
        softmax_scale,
        block_table=block_table,
        actual_seq_lengths_query=requests * (len(q) // len(requests)),
        actual_seq_lengths_kv=torch.full_like(requests, keys),
        query_rope=q_rope,
        key_rope=rope,
        layout_query="TND",
        layout_kv="PA_BSND",
        sparse_mode=_UNMASKED,
        attention_mode=_VALUES_ARE_THE_LATENT,
    )
    return lambda: call()[0]


def attention_gradients(
    q: Tensor, kv: Tensor, indices: Tensor, softmax_scale: float, grad_out: Tensor
) -> Callable[[], tuple[Tensor, ...]]:
    """Those of the queries' and the keys' latent parts, of the values, and of both RoPE parts."""
    tensors, lengths = _one_sequence(q, kv, indices)
    q_latent, q_rope, latent, rope, lists = tensors
    return functools.partial(
        getattr(importlib.import_module("torch_npu"), ATTENTION_GRADIENTS),
        q_latent,
        latent,
        latent,
        lists,
        grad_out,
        *_forward(tensors, lengths, softmax_scale),
        softmax_scale,
        1,  # `sparse_block_size`
        query_rope=q_rope,
        key_rope=rope,
        actual_seq_qlen=lengths[0],
        actual_seq_kvlen=lengths[1],
        layout="TND",
        sparse_mode=_UNMASKED,
        attention_mode=_VALUES_ARE_THE_LATENT,
    )


def indexer_loss_takes(heads: int, dim: int, index_heads: int, topk: int) -> bool:
    takes_heads = heads in (32, 64, 128) and index_heads in (8, 16, 32, 64)
    return takes_heads and dim == LATENT_DIM + ROPE_DIM and topk % 1024 == 0


def indexer_loss(
    q: Tensor, kv: Tensor, indices: Tensor, softmax_scale: float, indexer: Sequence[Tensor]
) -> Callable[[], tuple[Tensor, ...]]:
    """The gradients of the `indexer`'s queries, keys and weights, and the loss, with its target.

    It is causal, so keys of zeros are appended until the first query sees all the real ones.
    """
    index_q, index_k, weights = (each.detach() for each in indexer)
    kv, index_k = (torch.cat((x, x.new_zeros(len(q), x.shape[1]))) for x in (kv, index_k))
    tensors, lengths = _one_sequence(q, kv, indices)
    q_latent, q_rope, latent, rope, lists = tensors
    return functools.partial(
        getattr(importlib.import_module("torch_npu"), INDEXER_LOSS),
        q_latent,
        latent,
        index_q,
        index_k[:, None],
        weights,
        lists,
        *_forward(tensors, lengths, softmax_scale)[1:],
        softmax_scale,
        query_rope=q_rope,
        key_rope=rope,
        actual_seq_qlen=[len(q)],
        actual_seq_klen=[len(kv)],
        layout="TND",
        sparse_mode=_CAUSAL,
    )


def mhc_pre_takes(streams: int, channels: int) -> bool:
    return streams in (4, 6, 8) and channels % 16 == 0 and channels <= 16384


def mhc_pre(
    residual: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, norm_weight: Tensor
) -> Callable[[], tuple[Tensor, ...]]:
    """`x`, `post` and `comb`, from three of its ops. Their defaults are ours."""
    torch_npu = importlib.import_module("torch_npu")

    def call() -> tuple[Tensor, ...]:
        x, post, logits, *_ = getattr(torch_npu, MHC_PRE)(residual, weight, scale, bias)
        comb = torch_npu.npu_mhc_sinkhorn(logits)[0]
        return torch_npu.npu_rms_norm(x, norm_weight)[0], post, comb

    return call


def _split(whole: Tensor) -> list[Tensor]:
    return [part.contiguous() for part in whole.detach().split([LATENT_DIM, ROPE_DIM], -1)]


def _one_sequence(q: Tensor, kv: Tensor, indices: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Its training ops take no pages. The parts of `q` and `kv` and the lists; and both lengths."""
    lengths = [indices.new_full((1,), len(each)) for each in (q, kv)]
    return [*_split(q), *_split(kv[:, None]), indices[:, None]], lengths


def _forward(tensors: list[Tensor], lengths: list[Tensor], scale: float) -> tuple[Tensor, ...]:
    """The output, and the maximum and the sum of each softmax."""
    q_latent, q_rope, latent, rope, lists = tensors
    return getattr(importlib.import_module("torch_npu"), ATTENTION)(
        q_latent,
        latent,
        latent,
        lists,
        scale,
        actual_seq_lengths_query=lengths[0],
        actual_seq_lengths_kv=lengths[1],
        query_rope=q_rope,
        key_rope=rope,
        layout_query="TND",
        layout_kv="TND",
        sparse_mode=_UNMASKED,
        attention_mode=_VALUES_ARE_THE_LATENT,
        return_softmax_lse=True,
    )
