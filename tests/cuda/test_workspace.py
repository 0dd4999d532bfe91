"""Scratch tensors, and what the allocator keeps of them."""

from collections import namedtuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cann_ops_tilelang import hisa_indexer, native_sparse_attention, selected_attention
from cann_ops_tilelang._cuda.workspace import Overlay, Workspace, bytes_of
from tests.attention.hisa.inputs import causal, normal
from tests.attention.nsa import oracle
from tests.attention.nsa.inputs import DEFAULT, make_inputs, offsets, qkv, random_blocks

MIB = 2**20
DTYPES = st.sampled_from([torch.uint8, torch.bfloat16, torch.int32, torch.float32])
PARTS = st.none() | st.tuples(st.lists(st.integers(0, 9), max_size=3).map(tuple), DTYPES)


@given(parts=st.lists(PARTS, min_size=1, max_size=6))
def test_property_parts_are_dense_aligned_and_apart(parts):
    named = {f"part_{number}": part for number, part in enumerate(parts)}
    tensors = Workspace(namedtuple("Scratch", named), **named).allocate(torch.empty(0))
    assert [None if x is None else (x.shape, x.dtype) for x in tensors] == parts
    filled = [x.fill_(number) for number, x in enumerate(filter(torch.is_tensor, tensors))]
    for number, tensor in enumerate(filled):
        assert (tensor == number).all()
        assert tensor.is_contiguous()
        assert tensor.storage_offset() * tensor.itemsize % 256 == 0


def test_parts_lie_in_the_order_of_the_fields_and_inside_the_whole():
    scratch = namedtuple("Scratch", "whole first second")
    workspace = Workspace(scratch, second=((3,), torch.float32), first=((65,), torch.int32))
    whole, first, second = workspace.allocate(torch.empty(0))
    assert (first.data_ptr(), second.data_ptr()) == (whole.data_ptr(), whole.data_ptr() + 512)
    assert (workspace.ends["first"], whole.nbytes) == (512 // 16, 768)


def test_an_overlay_lies_within_its_part_and_takes_no_memory():
    scratch, host = namedtuple("Scratch", "first host guest"), ((128,), torch.float32)
    guest = Overlay(((3, 8), torch.uint16), "host", offset=32)
    workspace = Workspace(scratch, first=((1,), torch.int32), host=host, guest=guest)
    tensors = workspace.allocate(torch.empty(0))
    assert tensors.guest.data_ptr() == tensors.host.data_ptr() + 32
    assert (tensors.guest.shape, workspace.nbytes) == ((3, 8), 768)


@pytest.mark.parametrize(("parts", "wrong"), [(["a"], "b"), (["a", "b", "c"], "c")])
def test_a_missing_or_unknown_part_is_named(parts, wrong):
    with pytest.raises(TypeError, match=f"fields of Scratch differ in {{'{wrong}'}}"):
        Workspace(namedtuple("Scratch", "a b"), **dict.fromkeys(parts))


def test_growing_parts_take_few_sizes():
    parts = [((size, 1000), torch.float32) for size in range(1, 130_000, 13)]
    scratch = namedtuple("Scratch", "part")
    sizes = [Workspace(scratch, part=part, limit=496 * MIB).nbytes for part in parts]
    assert all(
        bytes_of(part) <= n <= 1.5 * bytes_of(part) for part, n in zip(parts, sizes, strict=True)
    )
    assert max(sizes) == 496 * MIB
    assert sum(set(sizes)) < 3.6 * max(sizes)


def reserved_by(calls):
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for call in calls:
        call()
    return (torch.cuda.memory_reserved() - before) / MIB


@pytest.mark.cuda
def test_the_indexer_reserves_little_as_the_keys_grow(device):
    q, k, k_scale, weights, starts, _ = normal(causal(8192, 2**19), 2**19).to(device)

    def call(keys):
        return lambda: hisa_indexer(q, k[:keys], k_scale[:keys], weights, starts, starts + keys)

    assert reserved_by(map(call, range(8192, 2**19 + 1, 8192))) < 512


@pytest.mark.cuda
def test_nsa_keeps_nothing_between_calls(device):
    """Of its own: a matmul, as in the layer, makes PyTorch keep a workspace for cuBLAS."""
    inputs, cu_seqlens = make_inputs(DEFAULT, 3000, device), offsets([3000], device)
    before = torch.cuda.memory_allocated()
    # Autograd's own thread may still hold the gradients for a moment after it has returned them.
    with torch.autograd.set_multithreading_enabled(False):
        oracle.with_gradients(
            lambda *x: native_sparse_attention(*x, cu_seqlens, schedule="fsa"), inputs
        )
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.cuda
def test_selected_attention_reserves_little_as_the_tokens_grow(device):
    inputs, listed = (
        qkv(DEFAULT, 8200, device),
        random_blocks(DEFAULT, 8200, offsets([8200], device)),
    )

    def call(tokens):
        leaves = [x[:tokens].requires_grad_() for x in inputs]
        out = selected_attention(*leaves, listed[:, :tokens], 64, offsets([tokens], device))
        torch.autograd.grad(out, leaves, out.detach())

    assert reserved_by(lambda n=n: call(n) for n in range(41, 8201, 41)) < 2300
