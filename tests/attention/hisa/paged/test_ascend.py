"""What is particular to the paged indexer's Ascend back end."""

import contextlib

import pytest
import torch

from cann_ops_tilelang import hisa_indexer_paged
from cann_ops_tilelang._ascend.topk.streaming import CAPACITY
from cann_ops_tilelang.attention.hisa.ascend import boundaries, stages
from cann_ops_tilelang.attention.hisa.paged.ascend import launcher
from cann_ops_tilelang.testing import AscendModelError, ascend_model
from cann_ops_tilelang.testing._model.l2 import CYCLES_PER_SECOND
from cann_ops_tilelang.traffic import ASCEND_950PR
from tests.attention.hisa.paged.engine import (
    BOTH_MODES,
    EXACT,
    ODD_CANDIDATES,
    ODD_EXACT,
    SMALL,
    Batch,
    int32,
    last_rows,
)
from tests.backends import MODEL_CORES, needs_npu
from tests.levels import slow_on_model, up_to_level

pytestmark = pytest.mark.ascend

# It shares all other kernels with `SMALL`.
SMALL_CANDIDATES = SMALL._replace(block_topk=None, candidate_topk=601)


def launches_of(batch, cores=MODEL_CORES, edit=None, most_rows=320):
    with ascend_model(cores=cores, edit=edit) as model:
        out = batch.run()
    batch.check(out, most_rows)
    return model.estimates


def scorer_in(launches):
    (scorer,) = (launch for launch in launches if launch.kernel == "hisa_score_pages")
    return scorer


# On the model, an address in GM is the host's own.
CHECKED_COPY = """
template <class To, class From, class Mode, class... Rest>
void checked_copy(To to, From from, long stride, Mode mode, long rows, long bytes, Rest... rest) {
  for (long i = 0; i < rows * bytes; ++i) {
    const auto code = reinterpret_cast<const uint8_t*>(from)[i / bytes * stride + i % bytes];
    if ((code & 0x7F) == 0x7F) model::fault("NaN is on its way to the cube");
  }
  asc_copy_gm2l1_nd2nz(to, from, stride, mode, rows, bytes, rest...);
}
"""


def refuse_nan(source):
    if "asc_copy_gm2l1_nd2nz" not in source:
        return source
    source = source.replace("asc_copy_gm2l1_nd2nz", "checked_copy")
    return source.replace('extern "C"', CHECKED_COPY + 'extern "C"')


@pytest.mark.parametrize("setting", up_to_level([SMALL], [], [ODD_EXACT]), ids=str)
def test_no_nan_reaches_the_cube_unless_a_row_sees_it(setting):
    """Unused slots, the means of partial pages and all of page 0 hold NaN."""
    lengths = [[2001], last_rows(5, 1027), [900, 500, 901], [setting.topk + 1], [0]]
    batch = Batch(setting, "packed", "cpu", lengths, width=70)
    batch.block_table.clamp_(min=0)
    batch.block_table[0, 2:4] = torch.tensor([-1, 2**30])
    launches_of(batch, edit=refuse_nan)

    batch.context_lens[0] += 1
    with pytest.raises(AscendModelError, match="NaN is on its way"):
        launches_of(batch, edit=refuse_nan)


@pytest.mark.parametrize("setting", [SMALL_CANDIDATES, slow_on_model(ODD_CANDIDATES)], ids=str)
def test_candidates_in_mixed_batches_bring_no_nan_to_the_cube(setting):
    """One request fills several row groups, and another has few pages in the cache."""
    lengths = [[17_001], last_rows(70, setting.reach + 66), [5], [0], [9000, 70, 8192, 8193]]
    batch = Batch(setting, "packed", "cpu", lengths)
    batch.block_table.clamp_(min=0)
    batch.block_table[0, 2:-1] = -1
    batch.block_table[4, 5::7] = 2**30
    launches_of(batch, edit=refuse_nan, most_rows=80)


@pytest.mark.slow_on_model
def test_a_wide_table_costs_candidates_no_bytes():
    def bytes_read(width):
        batch = Batch(SMALL_CANDIDATES, "packed", "cpu", [[3000], [900, 901]], width=width)
        return sum(launch.bytes_read for launch in launches_of(batch))

    assert bytes_read(2560) == bytes_read(47)


@BOTH_MODES
def test_the_work_follows_the_lengths_and_not_the_table(setting):
    def work(width):
        launches = launches_of(Batch(setting, "packed", "cpu", [[3000], [900, 901]], width=width))
        return sum(each.cycles for each in launches), sum(each.bytes_read for each in launches)

    assert work(2560) == pytest.approx(work(47), rel=0.05)


def test_draft_tokens_load_their_keys_once():
    def bytes_read(rows):
        batch = Batch(ODD_EXACT, "packed", "cpu", [last_rows(rows, 9000)])
        return scorer_in(launches_of(batch)).bytes_read

    assert 9000 * 36 < bytes_read(1) < bytes_read(4) < 1.1 * bytes_read(1)


@pytest.mark.parametrize("cores", up_to_level([MODEL_CORES], [], [7, 32]))
def test_one_long_request_among_short_ones_is_shared_by_all_cores(cores):
    lengths = [[500], [1024 * 8 * cores], [400], [0], [700]]
    batch = Batch(ODD_EXACT, "packed", "cpu", lengths)
    # A tile takes the cube 16 cycles, and each core's share of the long request is 32 tiles.
    assert 32 <= scorer_in(launches_of(batch, cores)).busy["cube M"] / 16 <= 39


@BOTH_MODES
def test_requests_cross_batches_and_chunks(monkeypatch, setting):
    """The workspace holds the means of five requests, and there are nine."""
    monkeypatch.setattr(launcher, "MAX_BATCH", 7)
    monkeypatch.setattr(launcher, "_MEAN_BYTES", 5 * 40 * (setting.dim + 4))
    monkeypatch.setattr(stages, "_chunk_rows", lambda *_: 2)
    rows = [0, 0, 1, 12, 1, 1, 0, 1, 3]
    lengths = [last_rows(count, 2500 - 200 * i) for i, count in enumerate(rows)]
    launches = launches_of(Batch(setting, "split", "cpu", lengths, width=40))
    plans = [launch.kernel for launch in launches].count("hisa_plan_requests")
    assert plans == (3 if setting.block_topk is None else 4)


def test_lengths_per_request_cross_batches_and_outnumber_what_ub_holds(monkeypatch):
    monkeypatch.setattr(launcher, "MAX_BATCH", 4)
    requests = [(3, 500), *[(0, 0)] * (boundaries.SEGMENT - 2), (7, 600), (2, 400)]
    batch = Batch(ODD_EXACT, "packed", "cpu", [last_rows(*each) for each in requests if each[0]])
    counts, lengths = (int32(each, "cpu") for each in zip(*requests, strict=True))
    with ascend_model(cores=MODEL_CORES):
        out = batch.run(
            block_table=batch.block_table[counts.sign().cumsum(0) - 1],
            cu_seqlens_q=int32([0, *counts.cumsum(0)], "cpu"),
            context_lens=lengths,
            per_request=True,
        )
    batch.check(out)


def test_slots_of_more_pages_than_ub_holds():
    setting = SMALL._replace(slots=True)
    launches_of(Batch(setting, "packed", "cpu", [[(CAPACITY + 2000) * setting.page + 9]]))


@pytest.mark.benchmark
def test_exact_decoding_is_estimated_within_one_and_a_half_times_its_bytes():
    batch = Batch(EXACT, "packed", "cpu", [[32_768]] * 32, width=2560)
    # Each request gets pages of its own, or L2 would serve them.
    pages = batch.block_table[:, :512].flatten()
    batch.block_table[:, :512] = torch.arange(len(pages)).view(32, 512)
    with ascend_model() as model:
        batch.run(cache=batch.cache.cache[pages], page_means=None)
    seconds = sum(launch.cycles for launch in model.estimates) / CYCLES_PER_SECOND
    assert 1 < seconds / (32 * 32_768 * 132 / ASCEND_950PR.gm_bytes_per_second) < 1.5


@pytest.mark.compiled
@pytest.mark.parametrize("setting", up_to_level([ODD_EXACT], [], [SMALL]), ids=str)
@pytest.mark.parametrize(
    ("device", "compiler"),
    # The second keeps this test working where there is no NPU. It captures no graph of launches.
    [pytest.param("npu", "npugraph_ex", marks=needs_npu), ("cpu", "aot_eager")],
    ids=["npu", "ascend-model"],
)
@pytest.mark.usefixtures("fresh_compiler")
def test_hisa_compile_replays_other_lengths_and_tables(device, compiler, setting):
    compiled = torch.compile(hisa_indexer_paged, backend=compiler, fullgraph=True, dynamic=False)
    replays = [[(1, 9), (2, 70), (1, 1)], [(3, 20_000), (0, 0), (1, 900)], [(1, 0), (1, 0), (2, 0)]]
    with ascend_model(cores=MODEL_CORES) if device == "cpu" else contextlib.nullcontext():
        batches = [
            Batch(
                setting,
                "packed",
                device,
                [last_rows(*each) for each in requests],
                width=2560,
                seed=seed,
            )
            for seed, requests in enumerate(replays)
        ]
        static = batches[0].arguments()
        hisa_indexer_paged(**static)  # kernels compile and load here: capture does no warm-up
        for batch in batches:
            for name, value in batch.arguments().items():
                if isinstance(value, torch.Tensor):
                    static[name].copy_(value)
            batch.check(compiled(**static))
