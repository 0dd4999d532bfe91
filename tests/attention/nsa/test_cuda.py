"""What holds for all of NSA's CUDA kernels: their memory, their loading and their speed."""

import re

import pytest
import torch

from cann_ops_tilelang._cuda import ADA, AMPERE
from cann_ops_tilelang.attention.nsa.contract import DEFAULTS
from cann_ops_tilelang.attention.nsa.cuda.shapes import Heads
from cann_ops_tilelang.attention.nsa.native.cuda import programs as native
from cann_ops_tilelang.attention.nsa.selected.cuda import programs as selected
from cann_ops_tilelang.attention.nsa.selected.cuda.plan import Blocks
from cann_ops_tilelang.bench import timing
from cann_ops_tilelang.bench.workloads.nsa import Layer
from tests.attention.nsa.decode.inputs import Cache
from tests.attention.nsa.inputs import (
    DEFAULT,
    make_inputs,
    offsets,
    qkv,
    settings_of,
)
from tests.attention.nsa.layer import assert_same_rows, make_layer, tokens
from tests.attention.nsa.native.checks import check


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
    blocks = Blocks(largest.block_size, largest.topk)
    listed = native.forward(heads, largest, arch) | native.backward(heads, blocks, arch)
    listed |= selected.forward(heads, blocks, arch)
    listed |= selected.backward_beside_window(heads, blocks, arch)
    assert 64 * 1024 < max(shared_bytes(trace()) for trace in listed.values()) <= kibibytes * 1024


@pytest.mark.cuda
def test_the_kernels_for_ada_are_right_on_this_gpu(device, run_as):
    """They have `mma.sync` in place of WGMMA, and one stage in place of two."""
    run_as(ADA)
    inputs, options = (
        make_inputs(DEFAULT, 1500, device),
        settings_of(DEFAULT),
    )
    for schedule in ("nsa", "fsa"):
        check(inputs, offsets([1300, 200], device), options, schedule)
    Cache(DEFAULT, [2000, 31], 2048, device).check_step(*qkv(DEFAULT, 2, device, seed=20), [1, 1])


@pytest.mark.cuda
def test_the_layers_peak_at_8192_tokens(device):
    workload = Layer(8192, passes="both")
    call = workload.call(workload.inputs(torch.device(device)))
    call()  # cuBLAS keeps a workspace from its first call
    assert timing.peak_bytes(call, torch.device(device)) < 850 * 2**20


@pytest.mark.cuda
def test_no_length_compiles_anything_new(device, forbid_loading):
    options = settings_of(DEFAULT)
    check(make_inputs(DEFAULT, 5, device), offsets([5], device), options)
    forbid_loading()
    for schedule, lengths in (("nsa", [777]), ("fsa", [100, 1, 50])):
        inputs = make_inputs(DEFAULT, sum(lengths), device)
        check(inputs, offsets(lengths, device), options, schedule)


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
