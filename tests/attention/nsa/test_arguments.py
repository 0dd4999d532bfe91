"""What NSA refuses. A bad argument is named, with what came and what is allowed."""

import math
import re

import pytest
import torch

from cann_ops_tilelang.attention.nsa import (
    NativeSparseAttention,
    compress,
    native_sparse_attention,
    selected_attention,
)
from cann_ops_tilelang.testing import ascend_model
from tests.attention.nsa.every_function import draw
from tests.attention.nsa.inputs import SMALL, offsets, qkv, random_blocks
from tests.attention.nsa.layer import make_layer, tokens


def empty(*shape, dtype=torch.bfloat16):
    """However large its shape, it takes no memory."""
    return torch.zeros((), dtype=dtype).expand(shape)


def ints(*shape):
    return empty(*shape, dtype=torch.int32)


ATTENTION = {
    "q": empty(40, 8, 64),
    "k": empty(40, 2, 64),
    "v": empty(40, 2, 64),
    "cu_seqlens": ints(3),
}
GOOD = {
    selected_attention: ATTENTION | {"block_indices": ints(2, 40, 4), "block_size": 64},
    native_sparse_attention: ATTENTION
    | {"k_compressed": empty(2, 2, 64), "v_compressed": empty(2, 2, 64), "gates": empty(40, 8, 3)},
    compress: {"x": empty(40, 2, 64), "cu_seqlens": ints(3)},
    NativeSparseAttention: {"hidden_size": 8, "num_q_heads": 4, "num_kv_heads": 2, "head_dim": 64},
}
SHARED = [
    ({"q": None}, TypeError, "q must be a torch.Tensor, got NoneType"),
    ({"q": empty(1, 40, 8, 64)}, ValueError, "q must have shape [T, Hq, D], got [1, 40, 8, 64]"),
    (
        {"q": empty(40, 8, 64, dtype=torch.float64)},
        TypeError,
        "or torch.float32, got torch.float64",
    ),
    ({"q": empty(40, 8, 96)}, ValueError, "q's head dimension must be 64 or 128, got 96"),
    (
        {"q": empty(40, 33, 64)},
        ValueError,
        "times k's head count (2), and a whole multiple, got 33",
    ),
    ({"q": empty(40, 66, 64)}, ValueError, "q's head count must be 1 to 32 times"),
    ({"q": empty(2**24 + 1, 8, 64)}, ValueError, "q's token count must be from 0 to 16777216"),
    (
        {"q": empty(2**24, 512, 64), "k": empty(2**24, 16, 64)},
        ValueError,
        "q's tokens x heads must be",
    ),
    ({"k": empty(40, 0, 64)}, ValueError, "k's head count must be from 1 to 512, got 0"),
    (
        {"k": empty(41, 2, 64)},
        ValueError,
        "k must have shape [T, Hkv, D] = [40, 2, 64], got [41, 2, 64]",
    ),
    (
        {"v": empty(40, 2, 128)},
        ValueError,
        "v must have shape k.shape = [40, 2, 64], got [40, 2, 128]",
    ),
    (
        {"v": empty(40, 2, 64, dtype=torch.float16)},
        TypeError,
        "v must have dtype torch.bfloat16, got",
    ),
    ({"k": empty(40, 2, 64).to("meta")}, ValueError, "k must be on cpu, like q, got meta"),
    ({"cu_seqlens": [0, 40]}, TypeError, "cu_seqlens must be a torch.Tensor, got list"),
    (
        {"cu_seqlens": ints(3).long()},
        TypeError,
        "cu_seqlens must have dtype torch.int32, got torch.int64",
    ),
    ({"cu_seqlens": ints(1)}, ValueError, "cu_seqlens' length must be from 2 to"),
    (
        {"cu_seqlens_k": ints(4)},
        ValueError,
        "cu_seqlens_k must have shape [sequences + 1] = [3], got [4]",
    ),
    ({"cu_seqlens_k": 40}, TypeError, "cu_seqlens_k must be Tensor or None, got int"),
    ({"softmax_scale": "1"}, TypeError, "softmax_scale must be a number or None, got str"),
    ({"softmax_scale": 0}, ValueError, "softmax_scale must be positive, from 1e-30 to 1e30, got 0"),
    ({"softmax_scale": 1e-50}, ValueError, "from 1e-30 to 1e30, got 1e-50"),
    ({"softmax_scale": 1e39}, ValueError, "from 1e-30 to 1e30, got 1e+39"),
    ({"softmax_scale": math.nan}, ValueError, "from 1e-30 to 1e30, got nan"),
    ({"schedule": None}, TypeError, "schedule must be str, got NoneType"),
    ({"schedule": "FSA"}, ValueError, "schedule must be 'auto', 'nsa' or 'fsa', got 'FSA'"),
    ({"block_size": 48}, ValueError, "block_size must be 32, 64 or 128, got 48"),
    ({"block_size": 64.0}, TypeError, "block_size must be an int, got float"),
]
KERNEL = [
    ({"kernel_stride": 12}, ValueError, "kernel_stride must be 4, 8, 16, 32, 64 or 128, got 12"),
    ({"kernel_size": 8}, ValueError, "kernel_size must be from 16 to 128, got 8"),
    (
        {"kernel_size": 40},
        ValueError,
        "kernel_size must be a multiple of kernel_stride (16), got 40",
    ),
]
SETTINGS = [
    *KERNEL,
    ({"kernel_size": 128, "kernel_stride": 128}, ValueError, "from 4 to 64 (block_size), got 128"),
    ({"topk": 65}, ValueError, "topk must be from 1 to 64, got 65"),
    ({"topk": 2}, ValueError, "local_blocks must be from 0 to 1 (topk - init_blocks), got 2"),
    ({"init_blocks": -1}, ValueError, "init_blocks must be from 0 to 16 (topk), got -1"),
    ({"window_size": -1}, ValueError, "window_size must be from 0 to 16777216, got -1"),
    ({"window_size": None}, TypeError, "window_size must be an int, got NoneType"),
]
BAD = {
    selected_attention: [
        *SHARED,
        ({"block_indices": ints(40, 2, 4)}, ValueError, "[Hkv, T, n] = [2, 40, 4], got [40, 2, 4]"),
        (
            {"block_indices": ints(2, 40, 65)},
            ValueError,
            "last dimension must be from 1 to 64, got 65",
        ),
        (
            {"block_indices": empty(2, 40, 4)},
            TypeError,
            "torch.int32 or torch.int64, got torch.bfloat16",
        ),
    ],
    native_sparse_attention: [
        *SHARED,
        *SETTINGS,
        ({"v_compressed": empty(1, 2, 64)}, ValueError, "Hkv, D] = [2, 2, 64], got [1, 2, 64]"),
        (
            {"gates": empty(40, 3)},
            ValueError,
            "gates must have shape [T, Hq, 3] = [40, 8, 3], got [40, 3]",
        ),
        (
            {"gates": ints(40, 8, 3)},
            TypeError,
            "gates must have dtype torch.bfloat16 or torch.float32",
        ),
    ],
    compress: [
        *KERNEL,
        ({"x": empty(40, 128)}, ValueError, "x must have shape [T, Hkv, D], got [40, 128]"),
        ({"weight": empty(2, 64, 64)}, ValueError, "D, D] = [2, 2048, 64], got [2, 64, 64]"),
        ({"weight": 1.0}, TypeError, "weight must be Tensor or None, got float"),
        (
            {"position": empty(2, 32, 64).float()},
            TypeError,
            "position must have dtype torch.bfloat16",
        ),
    ],
    NativeSparseAttention: [
        *SETTINGS,
        ({"num_q_heads": 33}, ValueError, "num_q_heads must be 1 to 32 times num_kv_heads (2)"),
        ({"head_dim": 32}, ValueError, "head_dim must be 64 or 128, got 32"),
        ({"hidden_size": 0}, ValueError, "hidden_size must be from 1 to"),
        (
            {"rope_theta": -1.0},
            ValueError,
            "rope_theta must be positive, from 1e-30 to 1e30, got -1",
        ),
        ({"schedule": "dense"}, ValueError, "schedule must be 'auto', 'nsa' or 'fsa', got 'dense'"),
    ],
}


@pytest.mark.parametrize(
    ("function", "change", "error", "message"),
    [
        pytest.param(f, *case, id=f"{f.__name__}-{case[2][:40]}")
        for f, cases in BAD.items()
        for case in cases
    ],
)
def test_a_bad_argument(function, change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        function(**GOOD[function] | change)


@pytest.mark.cuda
def test_float32_on_a_gpu(device):
    x = torch.zeros(40, 2, 64, device=device)
    with pytest.raises(
        TypeError, match=r"q must have dtype torch\.bfloat16 or torch\.float16, got"
    ):
        selected_attention(x, x, x, ints(2, 40, 4).to(device), 64, ints(2).to(device))


def test_bad_arguments_of_the_layer():
    layer, other = (
        NativeSparseAttention(8, 4, 2, 64),
        NativeSparseAttention(8, 4, 2, 64, kernel_size=16),
    )
    x = torch.zeros(5, 8)
    for call, error, message in [
        (
            lambda: layer(x[None], ints(2)),
            ValueError,
            "x must have shape [T, hidden_size], got [1, 5, 8]",
        ),
        (lambda: layer(x[:, :7], ints(2)), ValueError, "= [5, 8], got [5, 7]"),
        (
            lambda: layer(x.half(), ints(2)),
            TypeError,
            "x must have dtype torch.float32, got torch.float16",
        ),
        (lambda: layer(x, ints(2), {}), TypeError, "cache must be NSACache or None, got dict"),
        (lambda: layer(x, ints(2), layer.new_cache(2, 9)), ValueError, "+ 1] = [3], got [2]"),
        (lambda: layer(x, ints(2), other.new_cache(1, 9)), ValueError, "got (2, 64, 16, 16)"),
        (
            lambda: layer(x, ints(2), layer.new_cache(1, 9, dtype=torch.half)),
            TypeError,
            "cache must have",
        ),
        (lambda: layer.new_cache(1, 9, dtype="cpu"), TypeError, "dtype must be dtype or None"),
        (lambda: layer.new_cache(0, 9), ValueError, "sequences must be from 1 to"),
        (lambda: layer.new_cache(2, 2**23 + 1), ValueError, "max_length must be from 1 to 8388608"),
        (
            lambda: layer.new_cache(256, 131_072),
            ValueError,
            "from 1 to 65536 (sequences=256 share the cache's 16777216 tokens), got 131072",
        ),
    ]:
        with pytest.raises(error, match=re.escape(message)):
            call()


@pytest.mark.parametrize(
    ("sequences", "error", "message"),
    [
        (0, TypeError, "sequences must be Sequence, Tensor or None, got int"),
        ([0, 2], ValueError, "each of sequences must be from 0 to 1, got 2"),
        ([-1], ValueError, "each of sequences must be from 0 to 1, got -1"),
        ([True, False], TypeError, "each of sequences must be an int, got bool"),
        (torch.tensor([99]), TypeError, "sequences must have dtype torch.bool, got torch.int64"),
        (torch.tensor([True]), ValueError, "[cache's sequences] = [2], got [1]"),
        (torch.ones(2, dtype=torch.bool, device="meta"), ValueError, "sequences must be on cpu"),
    ],
)
def test_a_bad_reset_empties_nothing(sequences, error, message):
    layer = NativeSparseAttention(8, 4, 2, 64)
    cache = layer.new_cache(2, 9)
    layer(torch.zeros(5, 8), torch.tensor([0, 2, 5], dtype=torch.int32), cache)
    with pytest.raises(error, match=re.escape(message)):
        cache.reset(sequences)
    assert cache.lengths.tolist() == [2, 3]


def test_the_cached_form_and_second_derivatives_refuse_a_backward(device):
    q, k, v = qkv(SMALL, 40, device)
    cu_seqlens = offsets([40], device)
    arguments = q.requires_grad_(), k, v, random_blocks(SMALL, 40, cu_seqlens), 32, cu_seqlens
    with pytest.raises(NotImplementedError, match=r"cached form .* is forward only"):
        selected_attention(*arguments, cu_seqlens_k=cu_seqlens).sum().backward()
    with pytest.raises(NotImplementedError, match="has no second derivative"):
        torch.autograd.grad(selected_attention(*arguments).sum(), q, create_graph=True)


def test_forward_mode_is_refused():
    (q, k, v, _), listed, cu_seqlens = draw([50], "cpu")
    with pytest.raises(NotImplementedError, match="has no forward-mode derivative"):
        torch.func.jvp(lambda q: selected_attention(q, k, v, listed, 32, cu_seqlens), (q,), (q,))


def test_an_npu_is_refused():
    (q, k, v, _), listed, cu_seqlens = draw([50], "cpu")
    layer = make_layer("cpu")
    for name in ("_selected_attention", "_nsa_attention", "_nsa_unfold"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(
            f"cann_ops_tilelang::{name}", "PrivateUse1"
        )
    for call in (
        lambda: selected_attention(q, k, v, listed, 32, cu_seqlens),
        lambda: compress(k, cu_seqlens),
        lambda: layer(tokens(50, layer), cu_seqlens),
    ):
        with ascend_model(0), pytest.raises(NotImplementedError, match="has no Ascend kernels"):
            call()
