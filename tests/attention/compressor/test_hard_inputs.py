"""`compress_kv` on bad offsets, and on extreme values."""

import math
import random

import pytest
import torch

from tests.attention.compressor.checks import assert_identical, check, each_shape, run, v4_shapes
from tests.attention.compressor.inputs import CSA, make

MOST, LEAST = 2**31 - 1, -(2**31)


@v4_shapes
@pytest.mark.parametrize("excess", [None, -1, 0, 1])
def test_no_tokens_or_about_one_group(backend, shape, excess):
    check(make(shape, [0 if excess is None else shape.ratio + excess], backend.device))


@pytest.mark.parametrize(
    "offsets",
    [
        [0, 9, 30, 0, 0],
        [0, 9, 22, -1, -1],
        [7, 20],
        [-5, 13, 4, 26, 99],
        [30, 0],
        [LEAST, MOST, LEAST, MOST],
        [MOST, MOST],
    ],
    ids=str,
)
def test_offsets_are_clamped_and_raised(backend, offsets):
    check(make(CSA, [30], backend.device).with_offsets(offsets))


@pytest.mark.parametrize("count", [256, 257, 2500])
def test_many_sequences_of_which_most_are_empty(backend, count):
    rng = random.Random(count)
    steps = sorted(rng.sample(range(count), 12))
    offsets = [7 * sum(step <= s for step in steps) for s in range(count)]
    spoiled = [each if rng.random() < 0.6 else rng.randint(-9, each) for each in offsets]
    check(make(CSA, [87], backend.device).with_offsets(spoiled))


@each_shape
def test_what_no_entry_covers_may_hold_anything(backend, shape):
    ratio = shape.ratio
    case = make(shape, [6 * ratio], backend.device).with_offsets([1, 3 * ratio, 4 * ratio])
    expected = run(case)
    for tensor in case.values, case.gates:
        tensor[0] = tensor[2 * ratio + 1 : 3 * ratio] = tensor[4 * ratio :] = math.nan
        if shape.overlap:
            tensor[ratio + 1 :, : shape.width // 2] = math.nan
    case.grad[3:] = math.nan
    assert_identical(run(case), expected)


@v4_shapes
@pytest.mark.parametrize("scale", [2.0**10, 2.0**100])
def test_huge_gates(backend, shape, scale):
    case = make(shape, [2 * shape.ratio + 1], backend.device)
    check(case._replace(gates=case.gates * scale, bias=torch.zeros_like(case.bias)))


@v4_shapes
def test_a_gate_of_minus_infinity_leaves_its_token_out(backend, shape):
    case = make(shape, [3 * shape.ratio], backend.device)
    case.gates[: shape.ratio - 1] = case.gates[shape.ratio + 1 : 2 * shape.ratio] = -math.inf
    assert all(each.isfinite().all() for each in run(case))
    check(case)


@v4_shapes
@pytest.mark.parametrize("gate", [math.nan, math.inf, -math.inf])
def test_a_column_without_a_softmax_is_nan_and_spoils_no_other(backend, shape, gate):
    case = make(shape, [shape.ratio, 2 * shape.ratio], backend.device)
    case.gates[: shape.ratio, -3] = gate
    entries, *_ = run(case)
    assert entries.isnan().nonzero().tolist() == [[0, entries.shape[1] - 3]]
    check(case)
