"""A good and many bad calls of each of XAttention's functions."""

import math

import pytest
import torch

from cann_ops_tilelang import block_sparse_attention, xattention_prefill, xattn_estimate
from cann_ops_tilelang.attention import xattention
from cann_ops_tilelang.attention.xattention.agreement import estimate_in_stages
from tests.attention.xattention.oracle import assert_attention, assert_estimate, random_mask, states

FUNCTIONS = {
    "estimate": xattn_estimate,
    "attention": block_sparse_attention,
    "prefill": xattention_prefill,
    "scores": xattention.flat_group_gemm_fuse_reshape,
    "stats": xattention.softmax_compute_partial_stats,
    "merge": xattention.merge_softmax_stats,
    "sums": xattention.softmax_normalize_and_block_sum,
    "blocks": xattention.find_blocks_chunked,
}


every_function = pytest.mark.parametrize("name", FUNCTIONS)


def good_arguments(name, device):
    q, k, v = states(device, 300)
    scores, row = q[..., :40].float(), q[..., 0].float().abs()
    pair = {"query_states": q, "key_states": k}
    chunk = {"attn_weights_slice": scores, "reshaped_block_size": 16, "segment_size": 1, "scale": 1}
    return {
        "estimate": pair,
        "attention": {"q": q, "k": k, "v": v, "mask": random_mask(q, k), "sinks": row[0, :, 0]},
        "prefill": {"q": q, "k": k, "v": v},
        "scores": pair | {"stride": 8, "chunk_start": 0, "chunk_end": 38},
        "stats": chunk,
        "merge": {"m_chunks": [row, row], "l_chunks": [row, row]},
        "sums": chunk | {"m_global": row, "l_global": row, "chunk_start": 0, "real_q_len": 38},
        "blocks": {"input_tensor": scores.abs(), "current_index": 0, "threshold": 0.9},
    }[name]


def too_long(x):
    return x[:, :, :1].expand(-1, -1, 2**24 + 1, -1)


# The message, then the function and the one argument to change, to a value or by a function.
BAD_ARGUMENTS = {
    "stride must be 4, 8 or 16, got 32": ("estimate", "stride", 32),
    "block_size must be 64 or 128, got 256": ("estimate", "block_size", 256),
    "stride must be an int, got float": ("estimate", "stride", 8.0),
    "threshold must be from 0 to 1, got 90": ("estimate", "threshold", 90),
    "threshold must be from 0 to 1, got nan": ("estimate", "threshold", math.nan),
    "threshold must be from 0 to 1, got -1": ("estimate", "threshold", [0.5, -1, 0.5, 0.5]),
    "threshold must be a number, or a list or tensor": ("estimate", "threshold", "0.9"),
    "threshold must have shape [], [1] or [H] = [4], got [2]": ("estimate", "threshold", [1, 1]),
    "threshold must have dtype": ("estimate", "threshold", torch.ones(4, dtype=torch.int32)),
    "norm must be positive": ("estimate", "norm", 0),
    "chunk_size must be positive, got 0": ("estimate", "chunk_size", 0),
    "causal must be True or False, got str": ("estimate", "causal", "no"),
    "query_states must be a torch.Tensor, got NoneType": ("estimate", "query_states", None),
    "query_states must have dtype torch.bfloat16": (
        "estimate",
        "query_states",
        torch.Tensor.double,
    ),
    "key_states must have dtype torch.bfloat16, got torch.float16": (
        *("estimate", "key_states", torch.Tensor.half),
    ),
    "query_states must have shape [batch, H, Lq, D]": ("estimate", "query_states", lambda x: x[0]),
    "D, the last size of q, must be 32, 64, 96, 128, 160, 192, 224 or 256, got 48": (
        *("prefill", "q", lambda x: x[..., :48]),
    ),
    "Dv, the last size of v, must be 32, 64, 96,": ("prefill", "v", lambda x: x[..., :48]),
    "must be from 32 to 64 (D), got 128": ("attention", "v", lambda x: x.repeat(1, 1, 1, 2)),
    "softcap must be None, or from 0.001 to 100000, got 0.0": ("prefill", "softcap", 0),
    "softcap must be None, or from 0.001 to 100000, got inf": ("estimate", "softcap", math.inf),
    "softcap must be a number or None, got str": ("attention", "softcap", "50"),
    "sinks must be Tensor or None, got list": ("prefill", "sinks", [0.0] * 4),
    "sinks must have shape [H] = [4], got [2]": ("attention", "sinks", lambda x: x[:2]),
    "sinks must have dtype": ("attention", "sinks", torch.Tensor.double),
    "must be a multiple of Hkv, that of k, got 3 and 2": ("prefill", "q", lambda x: x[:, :3]),
    "0 to 172 (Lk, with causal=True), got 300": ("estimate", "key_states", lambda x: x[:, :, 128:]),
    "softmax_scale must be positive": ("prefill", "softmax_scale", 0.0),
    "key_states, must be from 0 to 16777216": ("scores", "key_states", too_long),
    "key_states must have shape [batch, Hkv, Lk, D] = [1, 2, 300, 64], got [0,": (
        *("scores", "key_states", lambda x: x[:0]),
    ),
    "v must have shape [batch, Hkv, Lk, Dv]": ("attention", "v", lambda x: x[:, :1]),
    "mask must have dtype torch.bool": ("attention", "mask", torch.Tensor.int),
    "block_size)] = [1, 4, 5, 5], got [1, 4, 3, 3]": ("attention", "block_size", 64),
    "softmax_scale must be a number or None": ("attention", "softmax_scale", "1"),
    "reshaped_block_size must be 4, 8, 16 or 32": ("stats", "reshaped_block_size", 128),
    "scale must be positive, from 1e-30 to 1e30, got inf": ("stats", "scale", math.inf),
    "m_chunks must hold at least one chunk": ("merge", "m_chunks", []),
    "l_chunks must be as long as m_chunks (2), got 1": ("merge", "l_chunks", lambda x: x[:1]),
    "l_chunks[1] must have shape": ("merge", "l_chunks", lambda x: [x[0], x[1][:, :1]]),
    "m_global must have shape [batch, H, rows]": ("sums", "m_global", lambda x: x[..., 1:]),
    "mode must be 'prefill', 'decode' or 'both', got 'all'": ("blocks", "mode", "all"),
    "current_index must be from 0 to": ("blocks", "current_index", -1),
    "num_to_choose must be from 0 to": ("blocks", "num_to_choose", -1),
    "threshold may be None only if num_to_choose is given": ("blocks", "threshold", None),
}


def bad_call(message, device):
    name, argument, change = BAD_ARGUMENTS[message]
    arguments = good_arguments(name, device)
    arguments[argument] = change(arguments[argument]) if callable(change) else change
    return FUNCTIONS[name], arguments


def everything(q, k, v, threshold):
    whole = xattn_estimate(q, k, threshold=threshold)
    staged = estimate_in_stages(q, k, 128, 8, threshold, 1024)
    return whole, staged, block_sparse_attention(q, k, v, whole[1])


def assert_everything(results, q, k, v, threshold):
    whole, staged, out = results
    assert_estimate(whole, q, k, threshold=threshold)
    assert_estimate(staged, q, k, threshold=threshold)
    assert_attention(out, q, k, v, whole[1])
