"""How the backward pass divides its work, and which kernels it launches. No GPU is needed."""

import itertools

import pytest

from cann_ops_tilelang._cuda import ADA, AMPERE, HOPPER
from cann_ops_tilelang.mhc.pre.backward.cuda.form import Form, Given
from cann_ops_tilelang.mhc.pre.backward.cuda.plan import splits_for, tiling_for
from tests.cuda.recorder import Recorder
from tests.mhc.pre.checks import run
from tests.mhc.pre.inputs import make


@pytest.mark.parametrize("arch", [HOPPER, AMPERE, ADA])
def test_every_form_has_room_for_two_stages(arch):
    for streams, gates, dtype in itertools.product(range(1, 9), (1, 2, 3), ("float16", "float32")):
        assert tiling_for(Form(streams, gates, dtype, given=Given(streams=True)), arch).stages >= 2


@pytest.mark.parametrize("slices", [1, 32, 56, 72, 133, 2**20])
@pytest.mark.parametrize("tokens", [1, 17, 8192, 2**30])
def test_a_split_is_neither_empty_nor_too_long(tokens, slices):
    splits = splits_for(tokens, slices, 132, adds=False)
    assert (splits - 1) * 16 < tokens <= splits * 16_384


@pytest.mark.parametrize("slices", [16, 32, 40, 56, 72])
def test_a_long_batch_keeps_the_sms_busy(slices):
    ctas = slices * splits_for(8192, slices, 132, adds=False)
    assert -ctas % 132 < ctas / 8


def test_one_nearly_full_wave_is_enough_with_more_to_read():
    assert splits_for(8192, 56, 132, adds=True) == 2 < splits_for(8192, 56, 132, adds=False)


@pytest.mark.parametrize(
    ("given", "trained", "launched"),
    [
        ([0], ["residual"], ["dots", "gates", "project"]),
        ([2], ["bias"], ["sinkhorn", "gates", "sums"]),
    ],
)
def test_only_the_kernels_with_work_are_launched(monkeypatch, given, trained, launched):
    launches = Recorder(monkeypatch, HOPPER).launches
    tensors, grads = make([5], 4, 40)
    run(tensors, [None] * 4)
    forward = len(launches)
    grads = [grad if position in given else None for position, grad in enumerate(grads)]
    run(tensors, grads, frozen=tensors.keys() - trained)
    assert [launch.kernel for launch in launches[2 * forward :]] == launched
