"""Every CUDA kernel is launched with arguments that fit its parameters. No GPU is needed.

The recorder checks each launch. No kernel runs, so the tensors' contents don't matter.
"""

import pytest
import torch

import cann_ops_tilelang as ops
from cann_ops_tilelang._cuda import HOPPER
from cann_ops_tilelang._jit.launch import launches_in
from cann_ops_tilelang._jit.programs import PACKAGE
from cann_ops_tilelang.attention import nsa, xattention
from cann_ops_tilelang.attention.norm_rope.op import norm_rope
from tests.backends import deterministic
from tests.cuda.recorder import Recorder, check_arguments

FP8, BF16, FP32, BYTES = torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.uint8


def empty(dtype, *shape, grad=False):
    return torch.empty(shape, dtype=dtype, requires_grad=grad)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def backward(*results):
    torch.autograd.backward(results, [torch.empty_like(each) for each in results])


def indexer():
    for rows, keys in [(3, 131_072), (2048, 32_768), (300, 600_000)]:
        q, weights, k = empty(FP8, rows, 64, 128), empty(FP32, rows, 64), empty(FP8, keys, 128)
        for block_topk in (64, None):
            inputs = q, k, empty(FP32, keys), weights, ints(rows), ints(rows)
            ops.hisa_indexer(*inputs, block_topk=block_topk)
    inputs = empty(FP8, 4096, 64, 128), *inputs[1:3], empty(FP32, 4096, 64), ints(4096), ints(4096)
    for candidate_topk in (None, 8192):
        ops.hisa_indexer(*inputs, block_topk=None, candidate_topk=candidate_topk)

    cache, means = empty(BYTES, 9, 64, 132), empty(BYTES, 9, 144)
    ops.store_index_keys(empty(BF16, 7, 128), cache, ints(7), means)
    ops.pool_index_pages(cache, means, ints(3))
    q, weights = empty(FP8, 2, 64, 128), empty(FP32, 2, 64)
    ops.hisa_indexer_paged(q, cache, weights, ints(2, 512), ints(3), ints(2), means, block_topk=64)
    ops.hisa_indexer_paged(q, cache, weights, ints(2, 1024), ints(3), ints(2), candidate_topk=8192)


def sparse_mla():
    q, kv = empty(BF16, 2, 16, 576, grad=True), empty(BF16, 900, 576, grad=True)
    sinks = empty(FP32, 16, grad=True)
    backward(*ops.sparse_mla(q, kv, ints(2, 512), 0.1, sinks=sinks, return_lse=True))
    torch.use_deterministic_algorithms(True)
    try:
        backward(ops.sparse_mla(q, kv, ints(2, 512), 0.1))
    finally:
        torch.use_deterministic_algorithms(False)
    ops.store_mla_kv(empty(BF16, 7, 512), empty(BF16, 7, 64), empty(BYTES, 4, 64, 656), ints(7))
    ops.store_mla_kv(empty(BF16, 7, 448), empty(BF16, 7, 64), empty(BYTES, 4, 2, 584), ints(7))
    ops.attention_mass(q, kv, ints(2, 512), empty(FP32, 2, 16), 0.1)


def compressor():
    values, bias = empty(BF16, 9, 1024, grad=True), empty(FP32, 4, 1024)
    backward(ops.compress_kv(values, values, ints(3), 4, bias=bias, overlap=True)[0])


def norm_and_rotation():
    angles = empty(BF16, 5, 64)
    backward(norm_rope(empty(BF16, 5, 3, 512, grad=True), angles, angles, eps=1e-6))


def indexer_loss():
    leaves = empty(BF16, 5, 4, 128, grad=True), empty(BF16, 9, 128, grad=True), empty(FP32, 5, 4)
    backward(ops.indexer_loss(*leaves, ints(5, 70), empty(FP32, 5, 70)))
    with deterministic():
        ops.indexer_loss(*leaves, ints(5, 70), empty(FP32, 5, 70))


def dense_indexer_loss():
    q, k = empty(BF16, 5, 4, 128, grad=True), empty(BF16, 9, 128, grad=True)
    indexer = q, k, empty(BF16, 5, 4), ints(5), ints(5).long()
    teacher = empty(BF16, 5, 3, 576), empty(BF16, 9, 576), 0.1
    ops.dense_indexer_loss(*indexer, *teacher)


def native_sparse_attention():
    layer = nsa.NativeSparseAttention(64, 4, 1, 64, rope_theta=1e4, schedule="fsa", dtype=BF16)
    backward(layer(empty(BF16, 300, 64), ints(3)))
    with torch.no_grad():
        layer(empty(BF16, 2, 64), ints(3), layer.new_cache(2, 4096))
    q, k = empty(BF16, 300, 4, 64, grad=True), empty(BF16, 300, 1, 64, grad=True)
    for schedule in ("nsa", "fsa"):
        backward(ops.selected_attention(q, k, k, ints(1, 300, 16), 64, ints(3), schedule=schedule))


def xattention_stages():
    q, k = empty(BF16, 1, 2, 2048, 64), empty(BF16, 1, 1, 2048, 64)
    ops.xattention_prefill(q, k, k)
    scores = xattention.flat_group_gemm_fuse_reshape(q, k, 8, 0, 256, True)
    row_max, row_sum = xattention.softmax_compute_partial_stats(scores, 16, 128, 0.3, 0, 0, True)
    xattention.merge_softmax_stats([row_max] * 2, [row_sum] * 2)
    xattention.softmax_normalize_and_block_sum(
        scores, row_max, row_sum, 16, 128, 0, 256, 0.3, 0, True
    )


def mhc_post():
    shapes = (BF16, 5, 1024), (BF16, 5, 4, 1024), (FP32, 5, 4), (FP32, 5, 4, 4)
    backward(ops.mhc_post(*(empty(*each, grad=True) for each in shapes)))


def mhc_pre():
    for channels in (1024, 40):
        parameters = empty(FP32, 24, 4 * channels, grad=True), empty(FP32, 3), empty(FP32, 24)
        backward(*ops.mhc_pre(empty(BF16, 5, 4, channels), *parameters))


CALLS = {
    "attention/compressor": compressor,
    "attention/hisa": indexer,
    "attention/indexer_loss": lambda: (indexer_loss(), dense_indexer_loss()),
    "attention/mla": sparse_mla,
    "attention/norm_rope": norm_and_rotation,
    "attention/nsa": native_sparse_attention,
    "attention/xattention": xattention_stages,
    "mhc": lambda: (mhc_post(), mhc_pre()),
    "quantize": lambda: ops.quantize_fp8(empty(BF16, 7, 128)),
}


@pytest.mark.parametrize("op", CALLS)
def test_every_kernel_that_the_source_launches_gets_fitting_arguments(monkeypatch, op):
    launches = Recorder(monkeypatch, HOPPER).launches
    CALLS[op]()
    written = {each.kernel for path in (PACKAGE / op).rglob("cuda") for each in launches_in(path)}
    assert {launch.kernel for launch in launches} == written


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("latent", lambda x: x.float()),
        ("latent", lambda x: x[:, :500]),
        ("rope", lambda x: x[:3]),
        ("slot_mapping", lambda x: x.repeat(2)[::2]),
        ("has_rope", float),
    ],
)
def test_the_recorder_notices_an_argument_that_does_not_fit(monkeypatch, name, wrong):
    launches = Recorder(monkeypatch, HOPPER).launches
    ops.store_mla_kv(empty(BF16, 7, 512), empty(BF16, 7, 64), empty(BYTES, 4, 64, 656), ints(7))
    ((kernel, program, arguments),) = launches
    with pytest.raises(AssertionError, match=rf"store\({name}="):
        check_arguments(kernel, program, arguments | {name: wrong(arguments[name])})
