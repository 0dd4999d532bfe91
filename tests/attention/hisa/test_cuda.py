"""What only a GPU can show: streams, recompilation, schedules and older GPUs' kernels."""

import pytest
import torch

from cann_ops_tilelang import hisa_indexer
from cann_ops_tilelang._cuda import ADA, AMPERE
from tests.attention.hisa.calls import (
    SMALL,
    case_id,
    check_integers,
    options,
    run,
    run_setting,
    small_inputs,
)
from tests.attention.hisa.inputs import FP8, causal, integers, normal, sample, scattered
from tests.attention.hisa.oracle import Oracle
from tests.attention.hisa.packed import Packed, many
from tests.attention.hisa.paged.engine import BOTH_MODES, EXACT, ODD_EXACT, PAGES_128
from tests.levels import up_to_level

pytestmark = pytest.mark.cuda


def test_the_op_queues_on_the_current_stream_and_does_not_wait(backend):
    inputs = small_inputs(backend)
    late = inputs._replace(weights=torch.zeros_like(inputs.weights))
    hisa_indexer(*late, **SMALL)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        hisa_indexer(*late, **SMALL)
        late.weights.copy_(late.weights.clone())
        torch.cuda._sleep(2 * 10**9)
        late.weights.copy_(inputs.weights)
        out = hisa_indexer(*late, **SMALL)
        assert not torch.cuda.current_stream().query()
        Oracle(inputs, **SMALL).assert_equal(out)


def test_new_lengths_compile_nothing(backend, forbid_loading):
    hisa_indexer(*small_inputs(backend, 0, 0), **SMALL)
    forbid_loading()
    for step in range(20):
        inputs = small_inputs(backend, 1 + 3 * step, 1 + 19 * step**2)
        Oracle(inputs, **SMALL).assert_equal(hisa_indexer(*inputs, **SMALL))


def test_new_lengths_compile_nothing_in_the_exact_mode(device, forbid_loading):
    check_integers([], 0, ODD_EXACT, device)
    forbid_loading()
    for rows, keys in [(1, 1), (2, 300), (1, 200_000), (70, 9000), (3000, 40_000)]:
        check_integers(causal(rows, keys), keys, ODD_EXACT, device)


@BOTH_MODES
def test_new_lengths_compile_nothing_with_sequence_offsets(device, setting, forbid_loading):
    Packed([0], 0, 0, setting, device).check()
    forbid_loading()
    for count, keys, rows in [(2, 90, 1), (9, 5000, 40), (700, 40_000, 2000)]:
        Packed(many(count, keys), keys, rows, setting, device).check()


@pytest.mark.parametrize(
    "schedule",
    # The last scores everything query-major.
    [(1, 32, 16), (8, 64, 32), (112, 2048, 64), (224, 1024, 128, 4096)],
    ids=case_id,
)
@pytest.mark.parametrize("heads", [64, 40])
def test_the_schedule_does_not_change_the_result(backend, schedule, heads):
    from cann_ops_tilelang.attention.hisa.cuda import launcher

    inputs = normal(scattered(3000, 30_000), 30_000, heads).to("cuda")
    expected = hisa_indexer(*inputs)
    out = torch.zeros_like(expected)
    launcher.hisa_indexer(out, *inputs, None, 128, 64, 2048, None, launcher.Schedule(*schedule))
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    "configuration",
    up_to_level([], [(64, 128, 128, 64, 2048)], [(16, 64, 32, 37, 333), (32, 64, 256, 5, 1)]),
    ids=case_id,
)
def test_the_kernels_for_ada_are_right_on_this_gpu(backend, run_as, configuration):
    run_as("sm_89")
    heads, dim, *setting = configuration
    inputs = integers(scattered(700, 20_000), 20_000, setting[0], heads, dim)
    out = run(backend, inputs, **options(*setting))
    Oracle(inputs, **options(*setting)).assert_equal(out, sample(700, 24))


def test_the_kernels_for_ada_are_right_on_this_gpu_in_the_exact_mode(device, run_as):
    run_as(ADA)
    for rows in (5, 700):
        check_integers(scattered(rows, 20_000), 20_000, EXACT, device)


def test_the_kernels_for_ada_are_right_on_this_gpu_with_sequence_offsets(device, run_as):
    run_as(ADA)
    Packed([0, 77, 20_001, 40_000], 40_000, 700, PAGES_128, device).check()


@pytest.mark.parametrize("setting", [EXACT, PAGES_128], ids=str)
def test_the_kernels_for_ampere_are_right_on_this_gpu(device, run_as, setting):
    run_as(AMPERE)
    for rows in (5, 700):
        check_integers(scattered(rows, 20_000), 20_000, setting, device)
    Packed([0, 77, 20_001, 40_000], 40_000, 700, setting, device).check()


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_on_ampere_a_key_with_nan_ranks_last(device, run_as, code):
    """If the code were taken for 480 or -480, these keys would be among the best."""
    run_as(AMPERE)
    inputs = integers([(0, 4096)] * 3, 4096, EXACT.page, EXACT.heads, EXACT.dim)
    k, odd = inputs.k.view(torch.uint8).clone(), torch.arange(1, 4096, 2)
    k[odd, odd // 2 % EXACT.dim] = code
    out = run_setting(inputs._replace(k=k.view(FP8), weights=inputs.weights.abs()), EXACT, device)
    assert out.tolist() == [list(range(0, 4096, 2))] * 3
