"""The entries of `compress_kv`, and their gradients, on ordinary inputs."""

import pytest
import torch

from cann_ops_tilelang import compress_kv
from tests.attention.compressor.checks import assert_identical, check, each_shape, run, v4_shapes
from tests.attention.compressor.inputs import BF16, CSA, FP32, INDEXER, Shape, around_groups, make
from tests.levels import slow_on_model, up_to_level
from tests.tensors import strided, transposed, unaligned


@each_shape
def test_sequences_that_end_around_a_group(backend, shape):
    check(make(shape, around_groups(shape.ratio), backend.device))


@pytest.mark.parametrize(
    "shape",
    up_to_level(
        [],
        [slow_on_model(INDEXER)],
        [
            Shape(2, False, 1),
            Shape(2, True, 2056, (BF16, BF16)),
            Shape(16, False, 128, (BF16,) * 3),
            Shape(127, True, 264),
            Shape(128, True, 1024, (FP32,) * 3),
        ],
    ),
)
def test_other_shapes(backend, shape):
    check(make(shape, around_groups(shape.ratio), backend.device))


@v4_shapes
def test_a_sequence_has_the_same_bits_in_any_batch(backend, shape):
    """Whatever lies before it, as left padding does, its groups count from its own start."""
    before, own = shape.ratio + 3, 2 * shape.ratio + 1
    case = make(shape, [before, own], backend.device)
    alone = case._replace(values=case.values[before:], gates=case.gates[before:])
    entries, _ = alone.with_offsets([0, own]).call(compress_kv)
    assert torch.equal(case.call(compress_kv)[0][1:3], entries)
    assert torch.equal(case.with_offsets([before, before + own]).call(compress_kv)[0][:2], entries)


@v4_shapes
def test_chunks_that_end_inside_a_group_give_the_entries_of_one_call(backend, shape):
    ratio, found, kept = shape.ratio, [], 0
    case = make(shape, [4 * ratio + 1], backend.device)
    for end in 1, ratio - 1, ratio, ratio + 1, 3 * ratio + 2, 4 * ratio + 1:
        chunk = case._replace(values=case.values[kept:end], gates=case.gates[kept:end])
        entries, _ = chunk.with_offsets([0, end - kept]).call(compress_kv)
        found += entries[len(found) - kept // ratio :]
        kept = max(len(found) - shape.overlap, 0) * ratio
    assert torch.equal(torch.stack(found), case.call(compress_kv)[0])


def in_a_wider_buffer(tensor):
    return torch.cat((tensor, tensor), 1)[:, tensor.shape[1] :]


@pytest.mark.parametrize("layout", [in_a_wider_buffer, strided, transposed, unaligned])
def test_a_layout_changes_no_bit(backend, layout):
    case = make(CSA, [9, 14], backend.device)
    moved = {name: layout(getattr(case, name)) for name in ("values", "gates", "bias", "grad")}
    assert_identical(run(case._replace(cu_seqlens=strided(case.cu_seqlens), **moved)), run(case))


def test_no_input_is_modified(backend):
    case, again = (
        make(CSA, [9, 14], backend.device).with_offsets([-3, 9, 2, 99]) for _ in range(2)
    )
    run(case)
    assert_identical([*case[:4], case.grad], [*again[:4], again.grad])
