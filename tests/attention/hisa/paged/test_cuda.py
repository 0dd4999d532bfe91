"""What only a GPU can show: streams, memory, recompilation and older GPUs' kernels."""

import pytest
import torch

from cann_ops_tilelang import pool_index_pages
from cann_ops_tilelang._cuda import ADA, AMPERE
from tests.attention.hisa.inputs import FP8
from tests.attention.hisa.paged import test_hard_inputs as hard
from tests.attention.hisa.paged import test_writers as writers
from tests.attention.hisa.paged.engine import (
    BOTH_MODES,
    BOTH_SCHEDULES,
    CANDIDATES,
    EXACT,
    ODD_CANDIDATES,
    ODD_EXACT,
    PAGES_128,
    SMALL_PAGES,
    Batch,
    Cache,
    last_rows,
)
from tests.attention.hisa.paged.step import Step
from tests.levels import up_to_level

pytestmark = pytest.mark.cuda


@BOTH_MODES
def test_a_step_queues_on_the_current_stream_and_does_not_wait(device, setting):
    step = Step(setting, "packed", device, [(2, 9000), (1, 1300)])
    late = step.inputs | {"k": torch.zeros_like(step.inputs["k"])}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step.run(late, *step.held)
        late["k"].copy_(late["k"].clone())
        torch.cuda._sleep(2 * 10**9)
        late["k"].copy_(step.inputs["k"])
        out = step.run(late, *step.held)
        assert not torch.cuda.current_stream().query()
        step.check(out)


@BOTH_MODES
def test_new_lengths_compile_nothing(device, setting, forbid_loading):
    first = Step(setting, "packed", device, [])
    nothing = {name: first.inputs[name][:0] for name in ("k", "slots", "pages")}
    first.run(first.inputs | nothing, *first.held)
    forbid_loading()
    for requests in [[(1, 1)], [(1, 600_000)], [(3, 900)] * 300, [(2000, 30_000), (1, 77)]]:
        step = Step(setting, "packed", device, requests)
        step.check(step.run(step.inputs, *step.held))


@pytest.mark.parametrize("setting", [EXACT, PAGES_128], ids=str)
@pytest.mark.parametrize(
    ("requests", "rows", "length", "width"),
    [
        (1, 8192, 131_072, 2048),
        (3, 15_000, 15_000, 2560),
        (1024, 4, 32_768, 2560),
        (128, 1, 2**18, 2**14),
        (40, 1, 1000, 2**18),
        (2, 300, 1000, 2**18),
    ],
)
def test_workspace_stays_under_256_mib(device, setting, requests, rows, length, width):
    batch = Batch(setting, "packed", device, [last_rows(rows, length)] * requests, width=width)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = batch.run()
    assert torch.cuda.max_memory_allocated() - before - out.nbytes < 256 * 2**20
    batch.check(out, most_rows=8)


ADA_SETTINGS = up_to_level([EXACT, PAGES_128, ODD_CANDIDATES], [], [CANDIDATES, SMALL_PAGES])
AMPERE_SETTINGS = up_to_level([ODD_EXACT, PAGES_128, ODD_CANDIDATES], [CANDIDATES], [SMALL_PAGES])


@pytest.mark.parametrize(
    ("arch", "setting"),
    [pytest.param(ADA, setting, id=f"ada-{setting}") for setting in ADA_SETTINGS]
    + [pytest.param(AMPERE, setting, id=f"ampere-{setting}") for setting in AMPERE_SETTINGS],
)
def test_the_kernels_for_older_gpus_are_right_on_this_one(device, arch, setting, run_as):
    run_as(arch)
    for requests in ([(1, 40_000), (3, 9000), (1, 5)], [(300, 20_000), (1, 9000), (20, 36_000)]):
        step = Step(setting, "packed-tails", device, requests)
        step.check(step.run(step.inputs, *step.held))


@pytest.mark.parametrize("setting", AMPERE_SETTINGS, ids=str)
@pytest.mark.parametrize(
    "test",
    [
        hard.test_3_requests_padded_to_4,
        hard.test_1_2_3_and_5_draft_tokens_in_one_batch,
        hard.test_garbage_past_a_requests_length_and_nan_in_unused_slots,
        hard.test_a_shared_prefix_and_pages_that_are_used_again,
        hard.test_most_scores_are_exactly_zero,
    ],
)
def test_hard_inputs_on_ampere(backend, run_as, setting, test):
    run_as(AMPERE)
    test(backend, setting, "packed", long=max(2 * setting.reach // 128 * 128, 20_480))


@BOTH_SCHEDULES
@pytest.mark.parametrize("setting", AMPERE_SETTINGS, ids=str)
@pytest.mark.parametrize("name", ["block_table", "all"])
def test_garbage_in_the_integer_tensors_on_ampere(backend, run_as, setting, name, rows):
    run_as(AMPERE)
    hard.test_garbage_in_any_integer_tensor(backend, setting, name, rows)


def test_a_page_outside_the_cache_on_ampere(backend, run_as):
    run_as(AMPERE)
    hard.test_a_page_outside_the_cache_ranks_last_and_has_no_slots(backend, ODD_EXACT)


@pytest.mark.parametrize("power_of_two", [False, True])
def test_ampere_stores_keys_and_scales(backend, run_as, power_of_two):
    run_as(AMPERE)
    writers.test_keys_and_scales(backend, "packed", (64, 128), torch.bfloat16, power_of_two)


def test_ampere_pools_every_code_to_the_bytes_that_this_gpu_does(device, run_as):
    """Page `c` holds only the code `c` in its first column. The others are finite and random."""
    cache, rng = Cache("packed", 256, 64, 128, device), torch.Generator(device).manual_seed(0)
    pages = torch.arange(256, device=device)
    cache.keys.random_(0, 256, generator=rng)
    cache.keys[cache.keys & 0x7F == 0x7F] = 0
    cache.keys[..., 0] = pages[:, None]
    cache.scales.uniform_(0.5, 2, generator=rng)
    expected = cache.page_means.clone()
    pool_index_pages(cache.cache, expected, pages)
    run_as(AMPERE)
    pool_index_pages(cache.cache, cache.page_means, pages)
    assert torch.equal(cache.page_means, expected)
    assert cache.means[[0x7F, 0xFF], 0].view(FP8).float().isnan().all()
