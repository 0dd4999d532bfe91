"""What all of XAttention's functions promise: clear errors, compilation, graphs and streams."""

import functools
import io
import math
import re

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from cann_ops_tilelang import block_sparse_attention, xattention_prefill, xattn_estimate
from cann_ops_tilelang.attention import xattention
from cann_ops_tilelang.attention.xattention.agreement import estimate_in_stages
from cann_ops_tilelang.testing import ascend_model
from tests.attention.xattention.oracle import assert_attention, assert_estimate, random_mask, states
from tests.baselines import benchmark_cases, check_against_baseline
from tests.levels import level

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


@pytest.mark.parametrize("message", BAD_ARGUMENTS)
def test_a_bad_argument_is_named(device, message):
    function, arguments = bad_call(message, device)
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        function(**arguments)


@pytest.mark.cuda
def test_a_gpu_refuses_fp32_and_tensors_left_on_the_cpu(device):
    q, k, _ = states(device, 10)
    with pytest.raises(TypeError, match=r"bfloat16 or torch\.float16, got torch\.float32"):
        xattn_estimate(q.float(), k.float())
    with pytest.raises(ValueError, match="key_states must be on cuda:0"):
        xattn_estimate(q, k.cpu())


@every_function
def test_an_npu_is_refused(name):
    with ascend_model(), pytest.raises(NotImplementedError, match="has no Ascend kernels"):
        FUNCTIONS[name](**good_arguments(name, "cpu"))


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "cann_ops_tilelang":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@every_function
def test_compile_opcheck(device, name):
    arguments = good_arguments(name, device)
    with Recorder() as recorder:
        FUNCTIONS[name](**arguments)
    assert set(torch.library.opcheck(*recorder.calls[0]).values()) == {"SUCCESS"}


def test_the_estimate_is_a_constant_and_the_attention_refuses_a_backward(device):
    q, k, v = (x.requires_grad_() for x in states(device, 300))
    assert not xattn_estimate(q, k)[0].requires_grad
    with pytest.raises(NotImplementedError, match="xattention_prefill is forward only"):
        xattention_prefill(q, k, v).sum().backward()
    sinks = torch.zeros(4, device=device, requires_grad=True)
    with pytest.raises(NotImplementedError, match="xattention_prefill is forward only"):
        xattention_prefill(*states(device, 300), sinks=sinks).sum().backward()


def test_autocast_lowers_the_states_but_not_the_sums(device):
    q, k, v = states(device, 300, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        result, out = estimate_in_stages(q, k, 128, 8, 0.9, 128), xattention_prefill(q, k, v)
    lowered = q.bfloat16(), k.bfloat16(), v.bfloat16()
    assert_estimate(result, *lowered[:2])
    assert torch.equal(out, xattention_prefill(*lowered))


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


class Prefill(torch.nn.Module):
    def forward(self, q, k, v):
        return xattention_prefill(q, k, v, threshold=0.8, softmax_scale=0.1)


@pytest.mark.usefixtures("fresh_compiler")
def test_compile_fullgraph_once_for_all_lengths(device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(Prefill(), backend=counter, fullgraph=True, dynamic=True)
    for lengths in [(300, 428), (1000, 1500), (513, 513)]:
        inputs = states(device, *lengths)
        assert torch.equal(compiled(*inputs), Prefill()(*inputs))
    assert counter.frame_count == 1


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [False, True])
@every_function
def test_compile_each_function(device, name, dynamic):
    function, arguments = FUNCTIONS[name], good_arguments(name, device)
    if name == "estimate":
        arguments |= {"threshold": [0.1, 0.5, 0.7, 0.9], "norm": 2.0}
    if name == "prefill":
        arguments |= {"threshold": 0.7, "softmax_scale": 0.2}
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(compiled(**arguments), function(**arguments), rtol=0, atol=0)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("message", list(BAD_ARGUMENTS)[:: (6, 6, 1)[level()]])
def test_compile_keeps_error_messages(device, message, dynamic):
    function, arguments = bad_call(message, device)
    compiled = torch.compile(function, backend="eager", fullgraph=True, dynamic=dynamic)
    with pytest.raises(Exception, match=re.escape(message)):
        compiled(**arguments)


def test_compile_export(device):
    length = {2: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(Prefill(), states(device, 300), dynamic_shapes=[length] * 3)
    file = io.BytesIO()
    torch.export.save(exported, file)
    inputs = states(device, 777)
    assert torch.equal(torch.export.load(file).module()(*inputs), Prefill()(*inputs))


@pytest.mark.cuda
@pytest.mark.usefixtures("fresh_compiler")
def test_compile_reduce_overhead_with_new_addresses(device):
    compiled = torch.compile(Prefill(), fullgraph=True, mode="reduce-overhead")
    for inputs in [states(device, 1000, seed=seed) for seed in range(4)]:
        assert torch.equal(compiled(*inputs), Prefill()(*inputs))


def everything(q, k, v, threshold):
    whole = xattn_estimate(q, k, threshold=threshold)
    staged = estimate_in_stages(q, k, 128, 8, threshold, 1024)
    return whole, staged, block_sparse_attention(q, k, v, whole[1])


def assert_everything(results, q, k, v, threshold):
    whole, staged, out = results
    assert_estimate(whole, q, k, threshold=threshold)
    assert_estimate(staged, q, k, threshold=threshold)
    assert_attention(out, q, k, v, whole[1])


@pytest.mark.cuda
def test_compile_graph_replays_changed_values(device):
    def draw(seed):
        return *states(device, 1500, seed=seed), torch.full((4,), 0.9 - seed / 4, device=device)

    static, graph = draw(0), torch.cuda.CUDAGraph()
    everything(*static)
    with torch.cuda.graph(graph):
        results = everything(*static)
    for inputs in map(draw, (1, 2)):
        torch._foreach_copy_(static, inputs)
        graph.replay()
        assert_everything(results, *inputs)


@pytest.mark.cuda
def test_the_ops_queue_on_the_current_stream_and_do_not_wait(device):
    q, k, v = states(device, 1500)
    late = torch.zeros_like(k)
    run = functools.partial(everything, q, late, v, [0.9, 0.8, 0.7, 0.6])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run()
        torch.cuda._sleep(2 * 10**9)
        late.copy_(k)
        results = run()
        assert not torch.cuda.current_stream().query()
        assert_everything(results, *run.args)


@pytest.mark.cuda
def test_new_lengths_and_head_counts_compile_nothing(device, forbid_loading):
    everything(*states(device, 1), 0.9)
    forbid_loading()
    for step in range(1, 8):
        inputs = *states(device, 61 * step**2, heads=(2 * step, step)), 0.9
        assert_everything(everything(*inputs), *inputs)


@pytest.mark.benchmark
@pytest.mark.parametrize(
    "case",
    benchmark_cases("xattn_estimate") + benchmark_cases("block_sparse_attention"),
    ids=lambda case: case.name,
)
def test_benchmark(case, pytestconfig):
    check_against_baseline(case, pytestconfig)
