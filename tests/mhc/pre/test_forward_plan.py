"""The forward pass's route, its sizes and its launches. No GPU is needed."""

import itertools

import pytest

from cann_ops_tilelang._cuda import ADA, AMPERE, HOPPER
from cann_ops_tilelang._cuda.gpu import Gpu
from cann_ops_tilelang._sizes import ceil_div
from cann_ops_tilelang.mhc.post.form import Form as PostForm
from cann_ops_tilelang.mhc.pre.cuda import plan
from cann_ops_tilelang.mhc.pre.cuda.one_pass.shape import EARLY_STAGES, Shape
from cann_ops_tilelang.mhc.pre.cuda.plan import Form
from tests.cuda.recorder import Recorder
from tests.mhc.pre.checks import op_for
from tests.mhc.pre.inputs import FP32, make

WIDTHS = range(1024, 7168 + 1, 1024)


def hopper(clusters=7, sms=132):
    gpu = Gpu(HOPPER, sms)
    gpu.resident_clusters = lambda size: clusters
    return gpu


def test_the_widths_that_take_one_pass():
    assert [c for c in range(1, 20_000) if plan.fits_one_pass(Form(), c, hopper())] == [*WIDTHS]


@pytest.mark.parametrize(
    ("form", "gpu"),
    [
        (Form(streams=2), hopper()),
        (Form(dtype="float16"), hopper()),
        (Form(dtype="float32"), hopper()),
        (Form(), hopper(clusters=0, sms=16)),
        (Form(), hopper(clusters=2, sms=78)),
        *((Form(), Gpu(arch, 132)) for arch in (AMPERE, ADA, "sm_100a", "sm_120a")),
    ],
)
def test_all_else_takes_two_passes(form, gpu):
    assert not plan.fits_one_pass(form, 4096, gpu)


@pytest.mark.parametrize("channels", [4096, 7168])
def test_every_cluster_has_a_tile_and_none_has_more_than_it_must(channels):
    for tokens in *range(1, 1200), 2**30:
        tiles = ceil_div(tokens, plan.tile_tokens(channels))
        clusters = plan.cluster_count(tokens, channels, hopper())
        assert 1 <= clusters <= min(tiles, 7)
        assert ceil_div(tiles, clusters) == ceil_div(tiles, 7)


@pytest.mark.parametrize("channels", WIDTHS)
def test_every_form_has_the_stages_and_registers_that_it_needs(channels):
    mixings, dtypes = (None, PostForm(4, True)), ("float32", "bfloat16")
    for mixing, gates, dtype, given in itertools.product(mixings, (1, 2, 3), dtypes, (False, True)):
        shape = Shape(Form(gates=gates, weight_dtype=dtype, given_pre=given), mixing, channels)
        # With fewer, the token warps would wait for a tile that only their own progress fetches.
        assert shape.stages >= EARLY_STAGES + 2
        assert shape.weight_buffers >= min(2, shape.form.octets)
        assert shape.gemm_registers % 8 == 0
        assert 256 - shape.gemm_registers >= (56 if mixing else 48)


@pytest.mark.parametrize(
    ("channels", "x_dtype", "expected"),
    [
        (1024, None, ["one_pass"]),
        (1024, FP32, ["forward", "one_pass"]),
        (40, None, ["forward", "project", "finish"]),
    ],
)
def test_the_launches_of_mhc_post_pre_ignore_the_batch(monkeypatch, channels, x_dtype, expected):
    launches = Recorder(monkeypatch, HOPPER).launches
    for leading in [], [3, 100]:
        tensors, _ = make(leading, 4, channels, fused=True)
        tensors["x"] = tensors["x"].to(x_dtype)
        op_for(tensors)(**tensors)
    assert [launch.kernel for launch in launches] == 2 * expected
    for few, many in zip(launches, launches[len(expected) :], strict=False):
        assert few.program is many.program
