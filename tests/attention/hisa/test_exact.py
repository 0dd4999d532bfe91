"""`block_topk=None`: every visible key is scored, at any length."""

import pytest
import torch

from cann_ops_tilelang import hisa_indexer
from cann_ops_tilelang._cuda import ADA
from tests.attention.hisa.calls import (
    check_integers,
    run_setting,
)
from tests.attention.hisa.inputs import (
    FP8,
    causal,
    integers,
    normal,
    sample,
    scattered,
    with_scores,
)
from tests.attention.hisa.oracle import Oracle
from tests.attention.hisa.paged.engine import EXACT, ODD_EXACT, SETTINGS, Batch, cases, last_rows
from tests.attention.hisa.patterns import PATTERNS, top
from tests.levels import slow_on_cpu

EXACT_SETTINGS = pytest.mark.parametrize(
    "setting", cases([each for each in SETTINGS if each.block_topk is None]), ids=str
)


@EXACT_SETTINGS
@pytest.mark.parametrize("windows", [causal, scattered])
@pytest.mark.parametrize("rows", [19, pytest.param(1100, marks=pytest.mark.large)])
def test_exact_on_small_integers(backend, setting, windows, rows):
    keys = 70_001 if backend.large else 9001
    check_integers(windows(rows, keys), keys, setting, backend.device)


@EXACT_SETTINGS
def test_close_on_random_inputs_whatever_the_other_rows(backend, setting):
    rows, keys = (1100, 50_000) if backend.large else (20, 9001)
    inputs = normal(scattered(rows, keys), keys, setting.heads, setting.dim)
    out = run_setting(inputs, setting, backend.device)
    Oracle(inputs, **setting.flat).assert_close(out, sample(rows, 12))
    for part in (slice(1), slice(3, 8), slice(None, None, 7)):
        assert torch.equal(run_setting(inputs.rows(part), setting, backend.device), out[part])


@EXACT_SETTINGS
def test_windows_at_every_edge(backend, setting):
    topk, keys = setting.topk, 8400
    lengths = [0, 1, 127, 128, 129, topk - 1, topk, topk + 1, 8191, 8192, 8193]
    windows = [(start, start + length) for start in (0, 127) for length in lengths]
    check_integers([*windows, (-5, 2**31 - 1), (900, 20)], keys, setting, backend.device)


@pytest.mark.parametrize(("rows", "keys"), [(0, 500), (3, 0), (1, 1), (33, 334)])
def test_small_and_empty_shapes(backend, rows, keys):
    check_integers(causal(rows, keys), keys, ODD_EXACT, backend.device)


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("keys", [slow_on_cpu(8191), 40_001, slow_on_cpu(300_000)])
@pytest.mark.parametrize(
    "setting", [ODD_EXACT, pytest.param(EXACT, marks=pytest.mark.large)], ids=str
)
def test_hard_scores(backend, setting, keys, name):
    scores = PATTERNS[name](keys)
    # Among many keys, the last window is split into parts that are shorter than its shortlist.
    windows = [(0, keys), (1, keys), (128, keys - 3), (4097, keys - 129), (1, min(keys, 33_000))]
    expected = torch.stack([top(scores, *window, setting.topk) for window in windows])
    for copies in (1, 150, 600) if backend.large else (1,):
        inputs = with_scores(windows * copies, scores, setting.heads, setting.dim)
        assert torch.equal(
            run_setting(inputs, setting, backend.device).cpu(), expected.repeat(copies, 1)
        )


@pytest.mark.large
@pytest.mark.parametrize("name", ["random", "ascending", "mostly_zero", "only_the_samples"])
def test_the_most_keys_in_bounded_memory(backend, name):
    keys = 2**24
    scores, windows = PATTERNS[name](keys), [(0, keys), (77, keys - 5), (keys - 9001, keys)]
    out = within_256_mib(with_scores(windows * 3, scores).to(backend.device)).cpu()
    expected = torch.stack([top(scores, *window, EXACT.topk) for window in windows])
    assert torch.equal(out, expected.repeat(3, 1))


@pytest.mark.large
@pytest.mark.parametrize(("rows", "keys"), [(40_000, 8192), (8192, 131_072), (600, 2**21)])
def test_workspace_stays_under_256_mib(backend, rows, keys):
    inputs = normal(causal(rows, keys), keys)
    out = within_256_mib(inputs.to(backend.device))
    Oracle(inputs, **EXACT.flat).assert_close(out, sample(rows, 4))


# The lengths of each request's rows. On a GPU, those over 32,768 are left to a kernel of their own.
MIXTURES = {
    "short": [last_rows(500, 3000)] * 3,
    "long": [last_rows(1500, 70_001)],
    "across_the_limit": [last_rows(1100, 33_300)],
    "long_first_and_last": [[2**20], last_rows(1400, 5000), [2**20 - 77, 40_000]],
    "long_in_between": [each for n in range(20) for each in ([50_000 * n + 1], [2500] * 70)],
    "two_chunks": [last_rows(8100, 8100), last_rows(300, 200_000), [0, 1, 999_999]],
}
EVERY_MIXTURE = pytest.mark.parametrize("name", MIXTURES)


def in_small_calls(rows, run):
    """`run(part)` for so few rows at a time that other kernels take them."""
    return torch.cat([run(slice(first, first + 64)) for first in range(0, rows, 64)])


def check_mixture(name, setting, device):
    lengths, keys = [length for each in MIXTURES[name] for length in each], 2**20 + 200
    windows = [(row // 50 % 3 * 77, row // 50 % 3 * 77 + n) for row, n in enumerate(lengths)]
    inputs = integers(windows, keys, setting.page, setting.heads, setting.dim)
    inputs = inputs._replace(weights=inputs.weights.to(setting.weights))
    held = inputs.to(device)
    out = run_setting(held, setting, device)
    expected = in_small_calls(len(out), lambda part: run_setting(held.rows(part), setting, device))
    assert torch.equal(out, expected)
    Oracle(inputs, **setting.flat).assert_equal(out, sample(len(out), 4))


@pytest.mark.cuda
@EVERY_MIXTURE
@pytest.mark.parametrize("setting", [EXACT, ODD_EXACT], ids=str)
def test_long_and_short_rows_in_one_call(device, setting, name):
    check_mixture(name, setting, device)


@pytest.mark.cuda
def test_long_and_short_rows_with_the_kernels_for_ada(device, run_as):
    run_as(ADA)
    for name in ("long", "long_in_between"):
        check_mixture(name, EXACT, device)


@pytest.mark.cuda
@EVERY_MIXTURE
@pytest.mark.parametrize("setting", [EXACT, ODD_EXACT], ids=str)
def test_long_and_short_rows_under_a_wide_block_table(device, setting, name):
    batch = Batch(setting, "packed", device, MIXTURES[name], width=2**21 // setting.page)

    def run(part):
        return batch.run(
            q=batch.q[part],
            weights=batch.weights[part],
            context_lens=batch.context_lens[part],
            cu_seqlens_q=(batch.cu_seqlens_q - part.start).clamp(0, len(batch.q[part])),
        )

    out = batch.run()
    assert torch.equal(out, in_small_calls(len(out), run))
    batch.check(out, most_rows=4)


def within_256_mib(inputs):
    memory = torch.get_device_module(inputs.q.device)
    memory.reset_peak_memory_stats()
    before = memory.memory_allocated()
    out = hisa_indexer(*inputs, **EXACT.flat)
    assert memory.max_memory_allocated() - before - out.nbytes < 256 * 2**20
    return out


@pytest.mark.nan_in_cube
def test_keys_outside_the_window_change_nothing(backend):
    inputs = normal([(130, 9900)] * 2, 10_000, ODD_EXACT.heads, ODD_EXACT.dim)
    expected = run_setting(inputs, ODD_EXACT, backend.device)
    for outside in (slice(130), slice(9900, None)):
        inputs.k[outside], inputs.k_scale[outside] = torch.tensor(torch.nan).to(FP8), torch.inf
    assert torch.equal(run_setting(inputs, ODD_EXACT, backend.device), expected)


def test_the_block_size_is_checked_and_has_no_effect(backend):
    inputs = normal(scattered(5, 3000), 3000, ODD_EXACT.heads, ODD_EXACT.dim).to(backend.device)
    other = hisa_indexer(*inputs, **ODD_EXACT.flat | {"k_block_size": 32})
    assert torch.equal(other, run_setting(inputs, ODD_EXACT, backend.device))
    with pytest.raises(ValueError, match="k_block_size must be 32, 64, 128 or 256, got 100"):
        hisa_indexer(*inputs, block_topk=None, k_block_size=100)
