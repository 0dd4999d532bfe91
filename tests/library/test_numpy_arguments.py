"""Settings as configs give them. Narrow integers would wrap around in the ops' own arithmetic."""

import numpy as np
import pytest
import torch

from cann_ops_tilelang import (
    block_sparse_attention,
    hisa_indexer,
    hisa_indexer_paged,
    quantize_fp8,
    sparse_mla,
    store_index_keys,
    xattention_prefill,
)
from cann_ops_tilelang.attention import nsa, xattention
from cann_ops_tilelang.testing import ascend_model
from tests.attention.hisa.inputs import causal, integers
from tests.attention.hisa.paged import engine
from tests.attention.mla import inputs as mla
from tests.attention.nsa.inputs import KERNEL, OPTIONS, SMALL, make_inputs, offsets, random_blocks
from tests.attention.xattention.oracle import random_mask, states


def stored_keys(k, power_of_two):
    cache = engine.Cache("packed", 1, 64, 64, "cpu")
    store_index_keys(k, cache.cache, torch.arange(len(k)), power_of_two=power_of_two)
    return cache.cache


def calls():
    cu_seqlens, inputs = offsets([300], "cpu"), make_inputs(SMALL, 300, "cpu")
    listed, (q, k, v) = random_blocks(SMALL, 300, cu_seqlens), states("cpu", 512, 512)
    scores = xattention.flat_group_gemm_fuse_reshape(q, k, 8, 0, 64)
    stats = xattention.softmax_compute_partial_stats(scores, 16, 16, 0.5)
    indexer = {"k_block_size": 64, "block_topk": 6, "topk_tokens": 100}
    batch = engine.Batch(engine.SMALL, "packed", "cpu", [[900]])
    latent = mla.draw("cpu", 3, 8, 9, softmax_scale=0.25, value_dim=200)
    return [
        (hisa_indexer, integers(causal(3, 900), 900, 64, 16, 64), indexer),
        (hisa_indexer_paged, (), batch.arguments()),
        (quantize_fp8, (inputs[0],), {"power_of_two": True}),
        (stored_keys, (k[0, 0, :9, :64], False), {}),
        (sparse_mla, (), latent.arguments() | {"return_lse": True}),
        (nsa.selected_attention, (*inputs[:3], listed, 32, cu_seqlens, 0.25), {}),
        (nsa.native_sparse_attention, (*inputs, cu_seqlens), OPTIONS | {"softmax_scale": 0.25}),
        (nsa.compress, (inputs[1], cu_seqlens), KERNEL),
        (xattention.xattn_estimate, (q, k, 64, 8, 2, [0.5] * q.shape[1], 64), {"causal": True}),
        (block_sparse_attention, (q, k, v, random_mask(q, k), 128), {"softmax_scale": 0.25}),
        (xattention_prefill, (q, k, v), {"block_size": 64, "stride": 16, "threshold": 0.5}),
        (xattention.flat_group_gemm_fuse_reshape, (q, k, 8, 3, 64, True), {}),
        (xattention.softmax_compute_partial_stats, (scores, 16, 16, 0.5, 1, 9, True), {}),
        (xattention.softmax_normalize_and_block_sum, (scores, *stats, 16, 16, 1, 60, 0.5, 9), {}),
        (xattention.find_blocks_chunked, (scores.abs(), 2, None, 5), {}),
    ]


CALLS = pytest.mark.parametrize("call", calls(), ids=lambda call: call[0].__name__)


def as_numpy(value, integer):
    kinds = {bool: np.bool_, int: integer, float: np.float32, list: np.array}
    return kinds[type(value)](value) if type(value) in kinds else value


def with_numpy(call, integer):
    function, args, kwargs = call
    args = [as_numpy(value, integer) for value in args]
    kwargs = {name: as_numpy(value, integer) for name, value in kwargs.items()}
    return lambda: function(*args, **kwargs)


@CALLS
@pytest.mark.parametrize("integer", [np.int64, np.uint8])
def test_a_function_gives_what_pythons_numbers_give(call, integer):
    function, args, kwargs = call
    torch.testing.assert_close(
        with_numpy(call, integer)(), function(*args, **kwargs), rtol=0, atol=0
    )


@pytest.mark.compiled
@pytest.mark.parametrize("integer", [np.int64, np.uint8])
def test_the_layer_and_its_cache(integer):
    options = {name: integer(value) for name, value in OPTIONS.items()}
    layer = nsa.NativeSparseAttention(
        *map(integer, (128, 4, 1, 64)), rope_theta=np.float32(1e4), **options
    )
    plain = nsa.NativeSparseAttention(128, 4, 1, 64, rope_theta=1e4, **OPTIONS)
    plain.load_state_dict(layer.state_dict())
    x, cu_seqlens = torch.randn(90, 128), offsets([20, 30, 40], "cpu")
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    assert torch.equal(compiled(x, cu_seqlens), plain(x, cu_seqlens))

    cache = layer.new_cache(integer(3), integer(200))
    assert torch.equal(layer(x, cu_seqlens, cache), plain(x, cu_seqlens, plain.new_cache(3, 200)))
    cache.reset([integer(1)])
    assert cache.lengths.tolist() == [20, 0, 40]
    cache.reset(np.array([2], dtype=integer))
    assert cache.lengths.tolist() == [20, 0, 0]


@pytest.mark.compiled
def test_a_compiled_call_takes_them_outside_the_graph():
    """Dynamo takes a NumPy scalar for a tensor. It must not go on to trace the back end."""
    inputs, graphs = integers(causal(3, 900), 900, 64, 16, 64), []

    def record(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    picks = torch.compile(hisa_indexer, backend=record)(*inputs, topk_tokens=np.int64(100))
    assert torch.equal(picks, hisa_indexer(*inputs, topk_tokens=100))
    assert not any("topk" in graph.code for graph in graphs)
    torch.compiler.reset()
    with pytest.raises(Exception, match="topk_tokens must be an int, got a NumPy value, which"):
        torch.compile(hisa_indexer, backend=record, fullgraph=True)(
            *inputs, topk_tokens=np.int64(9)
        )


def test_the_model():
    with ascend_model(np.int64(1), cores=np.uint8(200)) as model:
        assert model.vector_cores == 400
