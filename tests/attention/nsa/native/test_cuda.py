"""`native_sparse_attention` on a GPU, when a call is cut into chunks."""

import pytest

from cann_ops_tilelang.attention.nsa.selected.cuda import branch
from tests.attention.nsa.inputs import (
    BUILDS,
    make_inputs,
    offsets,
    settings_of,
)
from tests.attention.nsa.native.checks import check, check_cached


@pytest.mark.cuda
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("schedule", ["nsa", "fsa"])
@pytest.mark.parametrize("build", BUILDS[:3], ids=str)
def test_many_chunks(device, build, schedule):
    options = settings_of(build) | {"window_size": 200}
    check(make_inputs(build, 1500, device), offsets((1200, 1, 299), device), options, schedule)


@pytest.mark.cuda
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("build", BUILDS[:3], ids=str)
def test_the_schedule_changes_within_a_sequence(device, monkeypatch, build):
    monkeypatch.setattr(branch, "first_key_major_position", lambda _: 333)
    inputs = make_inputs(build, 2203, device)
    check(inputs, offsets((1500, 3, 700), device), settings_of(build))
    inputs, key_offsets = make_inputs(build, 300, device, 1900), offsets((400, 1500), device)
    check_cached(inputs, offsets((200, 100), device), key_offsets, settings_of(build), "auto")
