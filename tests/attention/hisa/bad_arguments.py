"""Calls that the indexer refuses, by the message that it must give."""

import torch

from tests.attention.hisa.inputs import causal, normal
from tests.backends import of_dtype


def cast(name, dtype):
    return lambda inputs: {name: of_dtype(dtype)(getattr(inputs, name))}


def sliced(name, index):
    return lambda inputs: {name: getattr(inputs, name)[index]}


def given_as(**arguments):
    return lambda inputs: arguments


BAD_ARGUMENTS = {
    "q must be a torch.Tensor, got NoneType": (TypeError, given_as(q=None)),
    "cu_seqlen_ke must be a torch.Tensor, got list": (TypeError, given_as(cu_seqlen_ke=[1, 2, 3])),
    "block_topk must be an int or None, got float": (TypeError, given_as(block_topk=8.0)),
    "topk_tokens must be an int, got bool": (TypeError, given_as(topk_tokens=True)),
    "q must have dtype torch.float8_e4m3fn, got torch.bfloat16": (
        TypeError,
        cast("q", torch.bfloat16),
    ),
    "k must have dtype torch.float8_e4m3fn, got torch.float8_e5m2": (
        TypeError,
        cast("k", torch.float8_e5m2),
    ),
    "k_scale must have dtype torch.float32 or torch.float8_e8m0fnu, got torch.float16": (
        TypeError,
        cast("k_scale", torch.float16),
    ),
    "weights must have dtype torch.bfloat16, torch.float16 or torch.float32, got torch.int32": (
        TypeError,
        cast("weights", torch.int32),
    ),
    "cu_seqlen_ks must have dtype torch.int32 or torch.int64, got torch.int16": (
        TypeError,
        cast("cu_seqlen_ks", torch.int16),
    ),
    "q must have shape [M, H, D], got [1, 3, 16, 64]": (ValueError, sliced("q", None)),
    "k must have shape [N, D], got [500, 1, 64]": (ValueError, sliced("k", (slice(None), None))),
    "H, the second size of q, must be from 1 to 64, got 0": (
        ValueError,
        sliced("q", (slice(None), slice(0))),
    ),
    "H, the second size of q, must be from 1 to 64, got 65": (
        ValueError,
        lambda inputs: {"q": inputs.q[:, :1].expand(3, 65, 64)},
    ),
    "D, the last size of q, must be 32, 64 or 128, got 48": (
        ValueError,
        sliced("q", (..., slice(48))),
    ),
    "k must have shape [N, D] = [500, 64], got [500, 32]": (
        ValueError,
        sliced("k", (..., slice(32))),
    ),
    "k_scale must have shape [N, 1] or [N] = [500], got [499]": (
        ValueError,
        sliced("k_scale", slice(499)),
    ),
    "k_scale must have shape [N] or [N, 1] = [500, 1], got [1, 500]": (
        ValueError,
        sliced("k_scale", None),
    ),
    "weights must have shape [M, H] = [3, 16], got [16]": (ValueError, sliced("weights", 0)),
    "cu_seqlen_ke must have shape [M] = [3], got [2]": (
        ValueError,
        sliced("cu_seqlen_ke", slice(2)),
    ),
    "N, the first size of k, must be from 0 to 16777216, got 16777217": (
        ValueError,
        lambda inputs: {"k": inputs.k[:1].expand(2**24 + 1, 64)},
    ),
    "k_block_size must be 32, 64, 128 or 256, got 0": (ValueError, given_as(k_block_size=0)),
    "block_topk must be from 2 to 256 (block_topk * k_block_size is at most 32768), got 1": (
        ValueError,
        given_as(block_topk=1),
    ),
    "block_topk must be from 2 to 128 (block_topk * k_block_size is at most 32768), got 129": (
        ValueError,
        given_as(k_block_size=256, block_topk=129),
    ),
    "topk_tokens must be from 1 to 8192, got 0": (ValueError, given_as(topk_tokens=0)),
    "topk_tokens must be from 1 to 8192, got 8193": (ValueError, given_as(topk_tokens=8193)),
    "candidate_topk must be an int or None, got float": (TypeError, given_as(candidate_topk=8e3)),
    "block_topk must be None beside candidate_topk, got 64: pass block_topk=None": (
        ValueError,
        given_as(candidate_topk=8192),
    ),
    "candidate_topk must be from 2048 to 16384 (it is at least topk_tokens), got 2047": (
        ValueError,
        given_as(block_topk=None, candidate_topk=2047),
    ),
    "candidate_topk must be from 1 to 16384 (it is at least topk_tokens), got 16385": (
        ValueError,
        given_as(block_topk=None, topk_tokens=1, candidate_topk=16_385),
    ),
}


def bad_call(backend, message):
    inputs = normal(causal(3, 500), 500, 16, 64).to(backend.device)
    return inputs._asdict() | BAD_ARGUMENTS[message][1](inputs)
