"""`native_sparse_attention` and its gradients against their definition."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang.attention.nsa import (
    compress,
    native_sparse_attention,
)
from tests.attention.nsa.inputs import (
    BUILDS,
    DEFAULT,
    RAGGED,
    SCHEDULES,
    SMALL,
    make_inputs,
    offsets,
    qkv,
    settings_of,
)
from tests.attention.nsa.native.checks import check, check_cached, picks_of


@pytest.mark.parametrize("build", BUILDS, ids=str)
def test_ragged_batch(device, build):
    check(make_inputs(build, sum(RAGGED), device), offsets(RAGGED, device), settings_of(build))


@pytest.mark.large
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("build", BUILDS, ids=str)
def test_long_ragged_batch(device, build, schedule):
    options = settings_of(build) | {"softmax_scale": 0.2}
    check(make_inputs(build, 2203, device), offsets((1500, 3, 700), device), options, schedule)


@settings(max_examples=10)
@given(lengths=st.lists(st.integers(0, 300), min_size=1, max_size=4), window=st.integers(0, 200))
def test_property_any_lengths_and_window(device, lengths, window):
    options = settings_of(SMALL) | {"window_size": window}
    check(make_inputs(SMALL, sum(lengths), device), offsets(lengths, device), options)


def test_every_head_of_a_group_has_a_say(device):
    """Head `h` looks for dimension `h`, which only block `2 + 2 * h` has."""
    inputs = make_inputs(SMALL, 400, device)
    q, entries = inputs[0].zero_(), inputs[3].zero_()
    for head in (1, 2, 3):
        q[:, 3 + head, head], entries[8 * (2 + 2 * head) + 3, 0, head] = 16, 16
    picks = picks_of(inputs, offsets([400], device), settings_of(SMALL))
    assert picks[0, -1].tolist() == [0, 4, 6, 8, 12]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_the_future_does_not_leak(device, schedule):
    cu_seqlens, options = offsets([300], device), settings_of(SMALL)
    kernel = {name: options[name] for name in ("kernel_size", "kernel_stride")}
    gates = make_inputs(SMALL, 300, device)[5]

    def run(q, k, v):
        entries = compress(k, cu_seqlens, **kernel), compress(v, cu_seqlens, **kernel)
        return native_sparse_attention(
            q, k, v, *entries, gates, cu_seqlens, **options, schedule=schedule
        )

    before, other = qkv(SMALL, 300, device), qkv(SMALL, 300, device, seed=7)
    after = [torch.cat((a[:101], 9 * b[101:])) for a, b in zip(before, other, strict=True)]
    assert torch.equal(run(*before)[:101], run(*after)[:101])
    assert not torch.equal(run(*before)[101], run(*after)[101])


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("build", [DEFAULT, SMALL], ids=str)
@pytest.mark.parametrize(
    ("lengths", "key_lengths"), [([1], [257]), ([1], [512]), ([1, 0, 70], [1500, 9, 333])]
)
def test_cached_keys(device, schedule, build, lengths, key_lengths):
    cu_seqlens, cu_seqlens_k = offsets(lengths, device), offsets(key_lengths, device)
    inputs, options = make_inputs(build, sum(lengths), device, sum(key_lengths)), settings_of(build)
    check_cached(inputs, cu_seqlens, cu_seqlens_k, options, schedule)
