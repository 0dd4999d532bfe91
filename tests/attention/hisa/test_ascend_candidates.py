"""What is particular to `candidate_topk` on Ascend. The contract is in test_candidates.py."""

import itertools
import math

import pytest
import torch

from cann_ops_tilelang._ascend.topk.multipass import SEGMENT
from cann_ops_tilelang._ascend.topk.ranks import short_ranks_of
from cann_ops_tilelang.attention.hisa import reference
from cann_ops_tilelang.attention.hisa.ascend import launcher, stages
from cann_ops_tilelang.attention.hisa.ascend.candidates.sum_queries import sum_queries
from cann_ops_tilelang.testing import ascend_model
from tests.ascend.kernels import on_registers
from tests.attention.hisa.inputs import FP8, at_least, integers, noise, scattered, with_estimates
from tests.attention.hisa.paged.engine import CANDIDATES, Batch, last_rows
from tests.attention.hisa.test_ascend import assert_right, on_the_model, small_inputs
from tests.backends import MODEL_CORES

pytestmark = [pytest.mark.ascend, pytest.mark.slow_on_model]


def counts(topk, candidates):
    return {"block_topk": None, "topk_tokens": topk, "candidate_topk": candidates}


def _ranks(first, second):
    return [short_ranks_of(first, second)]


def test_short_ranks_order_as_bf16_does():
    """Every high half, with low halves on either side of a tie."""
    high, low = torch.arange(-(2**15), 2**15), torch.tensor([0, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (high[:, None] * 2**16 + low).int().view(torch.float32).flatten()
    values = values.where(~values.isnan(), values + 1)  # quiet
    with ascend_model() as model:
        out = model.empty((len(values) // 128, 1, 128), torch.int16)
        model.launch(on_registers(_ranks, "float32", "int16"), values.view(-1, 2, 64), out)
    expected = reference.rank_of(values.bfloat16().float()) >> 16
    assert torch.equal(out.flatten().long() % 2**16, expected)


def test_summed_queries_have_the_bits_of_the_reference():
    rng = torch.Generator().manual_seed(0)
    # Sums of these are exact in any order. The lowest rows are below the quantiser's least scale.
    q = torch.randint(-16, 17, (40, 16, 64), generator=rng).to(FP8)
    weights = torch.randint(-64, 64, (40, 16), generator=rng) * 2.0 ** torch.arange(-35, 5)[:, None]
    with ascend_model(cores=MODEL_CORES) as model:
        summed = model.empty((40, 64), FP8)
        model.launch(sum_queries(16, 64, model.vector_cores), summed, weights, q.flatten(0, 1))
    assert torch.equal(summed.float(), reference.summed_query(q, weights).float())


@pytest.mark.parametrize(("topk", "count"), [(1, 1), (1, 9), (100, 100), (100, 16_384)])
def test_the_fewest_and_the_most_candidates(topk, count):
    keys = 4 * count + 300
    windows = [(0, keys), (127, 4 * count + 128), (127, 4 * count + 127)]
    assert_right(small_inputs(windows, keys), **counts(topk, count))


@pytest.mark.parametrize("first", [0, SEGMENT - 1, 5 * SEGMENT // 2])
def test_candidates_that_fill_whole_segments_and_leave_others_empty(first):
    keys, count = 5 * SEGMENT + 1, SEGMENT + 2000
    estimates = noise(keys).abs()
    estimates[first : first + count + 50] = 9  # the last 50 lose a tie
    assert_right(with_estimates([(0, keys), (1, keys)], estimates, 16, 64), **counts(100, count))


@pytest.mark.parametrize("chunk", [1, 8])
def test_rows_go_in_batches_and_chunks(monkeypatch, chunk):
    monkeypatch.setattr(launcher, "MAX_BATCH", 21)
    monkeypatch.setattr(stages, "_chunk_rows", lambda *_: chunk)
    pairs = zip(at_least(1300, 20, 4000, 0), scattered(20, 4000), strict=True)
    launches = assert_right(small_inputs([*itertools.chain(*pairs)], 4000), **counts(100, 300))
    chunks = [launch.kernel for launch in launches].count("hisa_rescore")
    assert chunks == sum(math.ceil(rows / chunk) for rows in (21, 19))


def test_64_rows_with_the_same_keys_load_them_once(monkeypatch):
    def reads_of_each_key(rows):
        inputs = small_inputs([(0, 9000 - row) for row in range(rows)], 9000)
        launches = assert_right(inputs, **counts(100, 300))
        (estimator,) = (each for each in launches if each.kernel == "hisa_estimate_keys")
        return estimator.bytes_read // (9000 * 64)

    monkeypatch.setattr(stages, "_chunk_rows", lambda *_: 128)
    assert [reads_of_each_key(rows) for rows in (1, 64, 65)] == [1, 1, 2]


def test_too_few_keys_for_a_long_row_take_the_launches_of_the_exact_mode():
    inputs = small_inputs([(0, 1200)], 1200)
    _, launches = on_the_model(inputs, **counts(100, 300))
    assert launches == on_the_model(inputs, **counts(100, None))[1]


def test_the_tuned_setting_on_all_the_cores_of_a_950():
    keys = 40_000
    windows = [(3, end) for end in last_rows(70, keys)]
    assert_right(integers(windows, keys), [0, 31, 32, 63, 64, 69], cores=32, **CANDIDATES.counts)
    with ascend_model():
        Batch(CANDIDATES, "split-tails", "cpu", [last_rows(3, keys), [32_768], [32_769]]).check()
