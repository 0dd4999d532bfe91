"""The CUDA back end's plans and memory. Most of it needs no GPU."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang import selected_attention
from cann_ops_tilelang._cuda import ADA, AMPERE
from cann_ops_tilelang.attention.nsa.contract import DEFAULTS
from cann_ops_tilelang.attention.nsa.cuda import programs
from cann_ops_tilelang.attention.nsa.cuda.plan import (
    Blocks,
    Heads,
    Limits,
    Shape,
    band_splits,
    make_chunking,
)
from cann_ops_tilelang.attention.nsa.cuda.schedule import first_key_major_position
from cann_ops_tilelang.bench import timing
from cann_ops_tilelang.bench.workloads.nsa import Layer
from tests.attention.nsa import test_native
from tests.attention.nsa.inputs import DEFAULT, offsets, qkv
from tests.attention.nsa.test_decoding import Cache
from tests.attention.nsa.test_module import assert_same_rows, make_layer, tokens
from tests.baselines import benchmark_cases, check_against_baseline

HEADS, WIDE, BLOCKS = Heads(8, 4, 128, "bfloat16"), Heads(4, 16, 128, "bfloat16"), Blocks(64, 16)


def shared_bytes(program):
    """With each buffer on a multiple of 1,024 bytes, which is the most that one is padded."""
    total = 0
    for shape, dtype in re.findall(
        r'alloc_buffer\(\(([\d, ]+)\)(.*)scope="shared', program.script()
    ):
        size = 2 if "16" in dtype else 4
        total += -(-size * torch.Size(map(int, re.findall(r"\d+", shape))).numel() // 1024) * 1024
    return total


@pytest.mark.parametrize(("arch", "kibibytes"), [(ADA, 99), (AMPERE, 163)])
@pytest.mark.parametrize("group", [1, 32])
def test_the_largest_settings_fit_in_shared_memory(arch, kibibytes, group):
    heads, largest = Heads(1, group, 128, "float16"), DEFAULTS._replace(block_size=128, topk=64)
    listed = programs.native_forward(heads, largest, arch)
    listed |= programs.native_backward(heads, Blocks(128, 64), arch)
    assert 64 * 1024 < max(shared_bytes(trace()) for trace in listed.values()) <= kibibytes * 1024


@pytest.mark.cuda
def test_the_kernels_for_ada_are_right_on_this_gpu(device, run_as):
    """They have `mma.sync` in place of WGMMA, and one stage in place of two."""
    run_as(ADA)
    inputs, options = (
        test_native.make_inputs(DEFAULT, 1500, device),
        test_native.settings_of(DEFAULT),
    )
    for schedule in ("nsa", "fsa"):
        test_native.check(inputs, offsets([1300, 200], device), options, schedule)
    Cache(DEFAULT, [2000, 31], 2048, device).check_step(*qkv(DEFAULT, 2, device, seed=20), [1, 1])


@settings(max_examples=500)
@given(
    heads=st.builds(
        Heads, st.integers(1, 8), st.integers(1, 32), st.sampled_from([64, 128]), st.just("float16")
    ),
    blocks=st.builds(Blocks, st.sampled_from([32, 64, 128]), st.integers(1, 64)),
    tokens=st.integers(1, 2**17) | st.just(2**17),
    sequences=st.integers(1, 1000),
    kind=st.sampled_from([(True, False), (True, True), (False, True)]),
)
def test_property_the_workspace_is_bounded_and_large_enough(heads, blocks, tokens, sequences, kind):
    _, backward = kind
    plan = make_chunking(Shape(heads, blocks, tokens, tokens, sequences), 132, Limits(), *kind)
    # The statistics, and the terms of a chunk's heads.
    of_rows = tokens * (8 * heads.query + backward * 16 * plan.heads * heads.group)
    assert plan.workspace.nbytes + of_rows < (506 + 128 * (heads.query > 192)) * 2**20
    *_, queue, _, _ = plan.workspace.allocate(torch.empty(0, device="meta"))
    lists, entries = plan.heads * plan.head_tiles, plan.heads * plan.tokens * blocks.slots
    assert 32 <= plan.piece_tokens <= 1024
    assert len(queue) >= min(lists, entries) + (entries - min(lists, entries)) // plan.piece_tokens


@pytest.mark.parametrize(
    ("heads", "tokens", "keys", "sequences", "key_major"),
    [
        (HEADS, 2048, 2048, 1, False),
        (HEADS, 65_536, 65_536, 1, True),
        (HEADS, 65_536, 65_536, 64, False),
        (WIDE, 8192, 8192, 1, False),
        (HEADS, 64, 64 * 131_072, 64, False),
        (HEADS, 4096, 131_072, 1, True),
    ],
)
def test_auto_follows_the_shapes(heads, tokens, keys, sequences, key_major):
    first = first_key_major_position(Shape(heads, BLOCKS, tokens, keys, sequences))
    assert (first is not None) == key_major


@pytest.mark.cuda
@pytest.mark.parametrize("heads", [HEADS, WIDE], ids=["32/8", "64/4"])
def test_the_workspace_at_131072_tokens(device, heads):
    tokens = 131_072
    q, k, v, grad = (
        torch.zeros(tokens, count, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
        for count in (heads.query, heads.kv, heads.kv, heads.query)
    )
    listed = torch.randint(2048, (heads.kv, tokens, 16), dtype=torch.int32, device=device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = selected_attention(q, k, v, listed, 64, offsets([tokens], device))
    assert torch.cuda.max_memory_allocated() - before - out.nbytes < 512 * 2**20
    results = out, *torch.autograd.grad(out, (q, k, v), grad)
    assert torch.cuda.max_memory_allocated() - before - sum(x.nbytes for x in results) < 512 * 2**20


@pytest.mark.cuda
def test_the_layers_peak_at_8192_tokens(device):
    workload = Layer(8192, passes="both")
    call = workload.call(workload.inputs(torch.device(device)))
    call()  # cuBLAS keeps a workspace from its first call
    assert timing.peak_bytes(call, torch.device(device)) < 850 * 2**20


@pytest.mark.parametrize(
    ("tokens", "sequences", "expected"),
    [(2048, 1, 16), (65_536, 8, 8), (65_536, 1024, 1), (131_072, 1, 15), (2**24, 1, 1)],
)
def test_the_shares_of_the_compressed_gradients_fit_the_workspace(tokens, sequences, expected):
    shape = Shape(HEADS, Blocks(64, 16), tokens, tokens, sequences)
    assert band_splits(shape, tokens // 16, 132, Limits()) == expected


@pytest.mark.cuda
def test_no_length_compiles_anything_new(device, forbid_loading):
    options = test_native.settings_of(DEFAULT)
    test_native.check(test_native.make_inputs(DEFAULT, 5, device), offsets([5], device), options)
    forbid_loading()
    for schedule, lengths in (("nsa", [777]), ("fsa", [100, 1, 50])):
        inputs = test_native.make_inputs(DEFAULT, sum(lengths), device)
        test_native.check(inputs, offsets(lengths, device), options, schedule)


@pytest.mark.cuda
@pytest.mark.parametrize("first", [0, 1])
def test_a_layers_first_call_loads_all_that_any_length_needs(device, forbid_loading, first):
    """Too few tokens for a compressed entry."""
    layer = make_layer(device)
    layer(tokens(first, layer), offsets([first], device)).sum().backward()
    layer(tokens(first, layer), offsets([first], device), layer.new_cache(1, 9))
    forbid_loading()
    x, cu_seqlens = tokens(300, layer), offsets([300], device)
    out = layer(x, cu_seqlens)
    out.sum().backward()
    assert_same_rows(layer(x, cu_seqlens, layer.new_cache(1, 300)), out)


@pytest.mark.benchmark
@pytest.mark.parametrize(
    "case",
    [
        case
        for op in ("selected_attention", "NativeSparseAttention", "nsa_decoding")
        for case in benchmark_cases(op)
    ],
    ids=lambda case: case.name,
)
def test_benchmark(case, pytestconfig):
    check_against_baseline(case, pytestconfig)
