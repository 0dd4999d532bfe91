"""The CUDA back end's builds, plans and memory. Most of it needs no GPU."""

import functools
import re
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang import _cuda, selected_attention
from cann_ops_tilelang._cuda import ADA, AMPERE, HOPPER
from cann_ops_tilelang.attention.nsa.contract import DEFAULTS
from cann_ops_tilelang.attention.nsa.cuda import kernels
from cann_ops_tilelang.attention.nsa.cuda.plan import Blocks, Heads, Shape, make_chunking
from cann_ops_tilelang.attention.nsa.cuda.schedule import prefers_key_major
from tests.attention.nsa import test_native
from tests.attention.nsa.inputs import DEFAULT, offsets
from tests.baselines import benchmark_cases, check_against_baseline
from tests.levels import up_to_level

HEADS, WIDE, BLOCKS = Heads(8, 4, 128, "bfloat16"), Heads(4, 16, 128, "bfloat16"), Blocks(64, 16)
FORWARD = "blocks_forward", "partial_forward", "band_forward", "choose_blocks"
BACKWARD = "blocks_key_gradients", "blocks_query_gradient", "band_key_gradients"
SMALL = "route", "merge_outputs", "mix", "delta", "merge_gradients", "narrow_sums"
ROWS = "unfold", "fold", "locate", "rotate"
BUILDS = up_to_level(
    [(HOPPER, "blocks_forward"), (HOPPER, "blocks_key_gradients")],
    [(HOPPER, "partial_forward"), (HOPPER, "choose_blocks"), (HOPPER, "route"), (ADA, BACKWARD[0])],
    [(HOPPER, stage) for stage in FORWARD + BACKWARD + SMALL + ROWS]
    + [
        (arch, stage)
        for arch in (AMPERE, "sm_100a", "sm_120a")
        for stage in (FORWARD[0], BACKWARD[0])
    ],
)


def program(stage, arch, heads=HEADS, blocks=BLOCKS):
    if stage in ROWS:
        row = heads.dim, heads.dtype, arch
        return (kernels.compression(*row) | kernels.rotation(*row) | kernels.locating(arch))[stage]
    if stage in FORWARD + SMALL[:3]:
        chosen = DEFAULTS._replace(block_size=blocks.size, topk=blocks.topk)
        return kernels.native_forward(heads, chosen, arch)[stage]
    return kernels.native_backward(heads, blocks, arch)[stage]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(("arch", "stage"), dict.fromkeys(BUILDS))
def test_kernels_compile(arch, stage):
    assert callable(_cuda.build({stage: program(stage, arch)}, arch)[stage])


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
    programs = kernels.native_forward(heads, largest, arch)
    programs |= kernels.native_backward(heads, Blocks(128, 64), arch)
    assert 64 * 1024 < max(map(shared_bytes, programs.values())) <= kibibytes * 1024


@pytest.mark.cuda
def test_the_kernels_for_ada_are_right_on_this_gpu(device, monkeypatch):
    """They have `mma.sync` in place of WGMMA, and one stage in place of two."""
    target = {
        "kind": "cuda",
        "arch": ADA,
        "code": ["sm_{}{}".format(*torch.cuda.get_device_capability())],
    }
    monkeypatch.setattr(_cuda, "bf16_architecture", lambda device: ADA)
    monkeypatch.setattr(_cuda, "_target", lambda arch: target)
    monkeypatch.setattr(kernels, "load", functools.cache(kernels.load.__wrapped__))
    inputs, options = (
        test_native.make_inputs(DEFAULT, 1500, device),
        test_native.settings_of(DEFAULT),
    )
    for schedule in ("nsa", "fsa"):
        test_native.check(inputs, offsets([1300, 200], device), options, schedule)


@settings(max_examples=500)
@given(
    heads=st.builds(
        Heads, st.integers(1, 8), st.integers(1, 32), st.sampled_from([64, 128]), st.just("")
    ),
    blocks=st.builds(Blocks, st.sampled_from([32, 64, 128]), st.integers(1, 64)),
    tokens=st.integers(1, 2**17) | st.just(2**17),
    sequences=st.integers(1, 1000),
    kind=st.sampled_from([(True, False), (True, True), (False, True)]),
)
def test_property_the_workspace_is_bounded_and_large_enough(heads, blocks, tokens, sequences, kind):
    partials, sums = kind
    plan = make_chunking(
        Shape(heads, blocks, tokens, tokens, sequences), 132, partials=partials, sums=sums
    )
    lists, entries = plan.heads * plan.head_tiles, plan.heads * plan.tokens * blocks.slots
    words = (lists + 1) * plan.list_words + 4 * plan.pieces + entries + 2 * tokens * heads.query
    words += plan.partial_slots * heads.group * (heads.dim // 2 + 1)
    words += sums * 2 * tokens * plan.heads * heads.dim
    assert 4 * words < 506 * 2**20
    assert 32 <= plan.piece_tokens <= 1024
    assert plan.pieces >= min(lists, entries) + (entries - min(lists, entries)) // plan.piece_tokens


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
    assert (
        prefers_key_major(Shape(heads, BLOCKS, tokens, keys, sequences), backward=False)
        == key_major
    )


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
def test_no_length_compiles_anything_new(device, monkeypatch):
    options = test_native.settings_of(DEFAULT)
    test_native.check(test_native.make_inputs(DEFAULT, 5, device), offsets([5], device), options)
    monkeypatch.setattr(_cuda, "build", None)
    for schedule, lengths in (("nsa", [777]), ("fsa", [100, 1, 50])):
        inputs = test_native.make_inputs(DEFAULT, sum(lengths), device)
        test_native.check(inputs, offsets(lengths, device), options, schedule)


@pytest.mark.benchmark
@pytest.mark.parametrize(
    "case",
    benchmark_cases("selected_attention") + benchmark_cases("NativeSparseAttention"),
    ids=lambda case: case.name,
)
def test_benchmark(case, pytestconfig):
    check_against_baseline(case, pytestconfig)
