"""`NativeSparseAttention` without a cache."""

import copy

import pytest
import torch

from cann_ops_tilelang.attention.nsa import (
    NativeSparseAttention,
)
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import (
    KERNEL,
    OPTIONS,
    SMALL,
    normal,
    offsets,
)
from tests.attention.nsa.layer import make_layer, tokens
from tests.attention.nsa.oracle import rope


def definition(x, weights, cu_seqlens, theta):
    """For sequences short enough to keep every block."""
    q, k, v = (
        (x @ weights[f"{name}_proj.weight"].T).unflatten(1, (-1, SMALL.dim)) for name in "qkv"
    )
    gates = (x @ weights["gate_proj.weight"].T).sigmoid().unflatten(1, (-1, 3))
    key_map = weights["k_compress_weight"], weights["k_compress_position"]
    k_compressed = oracle.compress(k, cu_seqlens, *key_map, **KERNEL)
    v_compressed = oracle.compress(v, cu_seqlens, weights["v_compress_weight"], **KERNEL)
    position, entry_position = (
        torch.zeros(len(each), device=x.device) for each in (k, k_compressed)
    )
    for rows, keys, places in oracle.spans(cu_seqlens):
        position[rows] = places[:, 0]
        entries, mask = oracle.visible_entries(keys, places, OPTIONS)
        entry_position[entries] = (
            torch.arange(mask.shape[1], device=x.device) * KERNEL["kernel_stride"]
        )
    rotated = rope(q, position, theta), rope(k, position, theta)
    entries = rope(k_compressed, entry_position, theta), v_compressed
    picks = torch.arange(SMALL.topk, device=x.device).expand(SMALL.kv_heads, len(x), -1)
    out = oracle.native(*rotated, v, *entries, gates, cu_seqlens, picks, OPTIONS)
    return out.flatten(1) @ weights["o_proj.weight"].T


@pytest.mark.parametrize("theta", [None, 1e4])
def test_output_and_every_gradient(device, theta):
    layer, cu_seqlens = make_layer(device, rope_theta=theta), offsets([70, 0, 3, 150], device)
    names, parameters = zip(*layer.named_parameters(), strict=True)

    def named(values):
        return dict(zip(names, values, strict=True))

    oracle.assert_matches(
        lambda x, *values: torch.func.functional_call(layer, named(values), (x, cu_seqlens)),
        lambda x, *values: definition(x, named(values), cu_seqlens, theta),
        [tokens(223, layer), *parameters],
        " ".join(["x", *names]),
    )


def test_compression_starts_as_the_mean():
    layer = NativeSparseAttention(8, 2, 2, 64)
    x, cu_seqlens = normal(70, 2, 64, like=(torch.float32, "cpu"), seed=0), offsets([70], "cpu")
    learned = oracle.compress(x, cu_seqlens, layer.k_compress_weight, layer.k_compress_position)
    torch.testing.assert_close(learned, oracle.compress(x, cu_seqlens))
    assert torch.equal(layer.k_compress_weight, layer.v_compress_weight)


def test_it_can_be_copied_and_made_on_the_meta_device():
    layer = NativeSparseAttention(8, 4, 2, 64, device="meta", dtype=torch.bfloat16)
    x = torch.empty(40, 8, device="meta", dtype=torch.bfloat16)
    assert copy.deepcopy(layer)(x, offsets([40], "meta")).shape == (40, 8)
