"""Hopper's forward kernel, in each of its shapes and with any number of clusters."""

import pytest
import torch

from cann_ops_tilelang._cuda.gpu import gpu_of
from cann_ops_tilelang.mhc.pre.cuda import launcher, plan
from tests.levels import up_to_level
from tests.mhc.pre.checks import assert_identical, both_ops, check, op_for
from tests.mhc.pre.inputs import BF16, FP16, PER_TOKEN, make

pytestmark = pytest.mark.cuda

# One with 16 tokens in a tile, and one with 8.
both_tiles = pytest.mark.parametrize("channels", [4096, 7168])


@pytest.fixture(autouse=True)
def gpu(device):
    gpu = gpu_of(torch.empty(0, device=device))
    if not plan.fits_one_pass(plan.Form(), 4096, gpu):
        pytest.skip("this GPU takes two passes")
    return gpu


def forward(tensors, tokens=slice(None)):
    per_token = {name for name in tensors.keys() & PER_TOKEN if tensors[name] is not None}
    return op_for(tensors)(**tensors | {name: tensors[name][tokens] for name in per_token})


def check_forward(tensors, grads):
    check(tensors, [None] * len(grads))


@both_ops
@pytest.mark.parametrize("channels", up_to_level([], [7168], [1024, 2048, 3072, 5120, 6144]))
def test_each_width(device, channels, fused):
    check_forward(*make([1001], 4, channels, device, fused=fused))


@pytest.mark.parametrize(
    "form",
    up_to_level(
        [],
        [{"parameter_dtype": FP16, "gates": 1, "norm": False}],
        [{"parameter_dtype": BF16, "given_pre": True}, {"fused": True, "gates": 2}],
    ),
    ids=str,
)
def test_other_forms_with_tiles_of_eight(device, form):
    check_forward(*make([333], 4, 7168, device, **form))


@both_ops
@both_tiles
def test_a_token_has_the_same_bits_in_any_slot_step_and_cluster(
    device, monkeypatch, channels, fused
):
    tensors, _ = make([3700], 4, channels, device, fused=fused)
    whole = forward(tensors)
    for first, count in (0, 1), (3699, 1), (5, 17), (11, 128), (1, 513):
        part = slice(first, first + count)
        assert_identical(forward(tensors, part), tuple(each[part] for each in whole))
    # A single cluster has more steps here than its CTAs have threads for the gates.
    for clusters in 1, 3, 40:
        monkeypatch.setattr(launcher, "cluster_count", lambda *_, count=clusters: count)
        assert_identical(forward(tensors), whole)


def test_a_gpu_without_room_for_clusters_takes_two_passes(device, monkeypatch, gpu):
    monkeypatch.setattr(gpu, "resident_clusters", lambda size: 0)
    check_forward(*make([100], 4, 4096, device, fused=True))


def test_calls_on_many_streams_share_the_gpu(device):
    tensors, _ = make([600], 4, 4096, device, fused=True)
    expected, results = forward(tensors), []
    matrix = torch.ones(4096, 4096, dtype=BF16, device=device)
    streams = [torch.cuda.Stream(priority=-(number % 2)) for number in range(12)]
    torch.cuda.synchronize()
    for stream in 3 * streams:
        with torch.cuda.stream(stream):
            results.append(forward(tensors))
            torch.mm(matrix, matrix)
    torch.cuda.synchronize()
    for result in results:
        assert_identical(result, expected)
