"""`candidate_topk` on pages. `test_hard_inputs.py` and `test_batch_invariance.py` also run it."""

import random

import pytest
import torch

from cann_ops_tilelang import hisa_indexer_paged
from tests.attention.hisa.inputs import with_estimates
from tests.attention.hisa.paged.calls import call, good_arguments
from tests.attention.hisa.paged.engine import (
    EVERY_CANDIDATE_SETTING,
    EVERY_LAYOUT,
    ODD_CANDIDATES,
    Batch,
    Cache,
    int32,
    last_rows,
)
from tests.attention.hisa.paged.step import Step
from tests.attention.hisa.test_candidates import BOTH_SIZES, ESTIMATES, EVERY_ROUTE
from tests.backends import quick_compiler

pytestmark = pytest.mark.slow_on_model

OPS = torch.ops.cann_ops_tilelang


@pytest.mark.large
@EVERY_CANDIDATE_SETTING
@EVERY_LAYOUT
def test_long_chunks_beside_decoding(backend, setting, layout):
    requests = [
        (1, 140_000),
        (1100, 140_001),
        (3, setting.reach + 2),
        (200, 70_000),
        (0, 0),
        (900, setting.reach + 700),
        (1, 5),
    ]
    batch = Batch(setting, layout, backend.device, [last_rows(*each) for each in requests])
    batch.check(most_rows=32)


@BOTH_SIZES
@pytest.mark.parametrize("name", ESTIMATES)
def test_hard_estimates(backend, setting, name):
    device, keys = backend.device, 70_400 if backend.large else 6400
    lengths = [keys] * 4 + [keys - 131] * 4
    inputs = with_estimates([(0, 0)] * len(lengths), ESTIMATES[name](keys), *setting[:2]).to(device)
    batch, pages = Batch(setting, "packed", device, [lengths]), keys // setting.page
    table = torch.randperm(pages, generator=torch.Generator().manual_seed(0)).to(device)
    batch.cache = Cache("packed", pages, setting.page, setting.dim, device)
    batch.cache.keys[table] = inputs.k.view(torch.uint8).unflatten(0, (pages, -1))
    batch.cache.scales[table] = inputs.k_scale.view(pages, -1)
    batch.q, batch.weights, batch.block_table = inputs.q, inputs.weights, table[None].int()
    out = batch.run()
    batch.check(out)
    for copies in (40, 140) if backend.large else ():
        rows = inputs.rows(list(range(len(lengths))) * copies)
        more = batch.run(
            q=rows.q,
            weights=rows.weights,
            cu_seqlens_q=int32([0, len(rows.q)], device),
            context_lens=batch.context_lens.repeat(copies),
        )
        assert torch.equal(more, out.repeat(copies, 1))
    # Decoding steps, whose rows are split over many CTAs, over two, and not at all.
    for requests in (1, 60, 200) if backend.large else ():
        own = [number % len(lengths) for number in range(requests)]
        step = batch.run(
            q=inputs.rows(own).q,
            weights=inputs.weights[own],
            block_table=batch.block_table.repeat(requests, 1),
            cu_seqlens_q=int32(range(requests + 1), device),
            context_lens=batch.context_lens[own],
        )
        assert torch.equal(step, out[own])


@pytest.mark.large
@BOTH_SIZES
@pytest.mark.parametrize("table_keys", [140_032, 2**19, 2**22], ids=["one", "several", "too_many"])
def test_a_decoding_step_in_any_number_of_rounds(backend, setting, table_keys):
    lengths = [
        min(table_keys, 450_001),
        5,
        setting.reach,
        70_000,
        setting.topk + 1,
        setting.reach + 1,
    ] * 20
    requests = [last_rows(1 + number % 2, length) for number, length in enumerate(lengths)]
    width = table_keys // setting.page
    Batch(setting, "packed", backend.device, requests, width=width).check(most_rows=16)


@BOTH_SIZES
@EVERY_ROUTE
@pytest.mark.parametrize("missing", [0.1, 0.9, 1])
def test_pages_outside_the_cache_rank_last(backend, setting, rows, missing):
    lengths = last_rows(rows, 2 * setting.reach + 9)
    batch, rng = Batch(setting, "split", backend.device, [lengths]), random.Random(0)
    outside = [-(2**31), -1, len(batch.cache.cache), 2**26 + 1, 2**31 - 1]
    table = [
        rng.choice(outside) if rng.random() < missing else page
        for page in batch.block_table[0].tolist()
    ]
    batch.block_table = int32([table], backend.device)
    batch.check(most_rows=8)


@BOTH_SIZES
@EVERY_ROUTE
def test_lengths_past_the_table_are_clamped_before_a_row_is_judged_long(backend, setting, rows):
    pages = setting.reach // setting.page
    for width in (pages, pages + 1):
        batch = Batch(setting, "packed", backend.device, [[width * setting.page] * rows])
        batch.context_lens[1:] = 2**31 - 1
        batch.check(most_rows=4)


@pytest.mark.large
@BOTH_SIZES
@EVERY_LAYOUT
def test_a_long_chunk_at_byte_offsets_past_32_bits(backend, setting, layout):
    first_page, lengths = 2**32 // (setting.page * setting.dim), last_rows(700, 40_000)
    Batch(setting, layout, backend.device, [lengths], first_page=first_page).check(most_rows=6)


@pytest.mark.large
@EVERY_CANDIDATE_SETTING
@pytest.mark.parametrize(
    ("requests", "rows", "length", "table_keys"),
    [
        (1, 8192, 131_072, 131_072),
        (3, 7000, 70_000, 163_840),
        (1024, 4, 66_000, 163_840),
        (128, 1, 2**18, 2**20),
        (2, 700, 70_000, 2**24),
    ],
)
def test_workspace_stays_under_256_mib(backend, setting, requests, rows, length, table_keys):
    lengths = [last_rows(rows, length)] * requests
    batch = Batch(setting, "packed", backend.device, lengths, width=table_keys // setting.page)
    memory = torch.get_device_module(backend.device)
    memory.reset_peak_memory_stats()
    before = memory.memory_allocated()
    out = batch.run()
    assert memory.max_memory_allocated() - before - out.nbytes < 256 * 2**20
    batch.check(out, most_rows=4)


@pytest.mark.cuda
def test_new_lengths_compile_nothing(backend, forbid_loading):
    Batch(ODD_CANDIDATES, "packed", "cuda", []).check()
    forbid_loading()
    for requests in [[(1, 1)], [(1, 600_000)], [(3, 5000)] * 300, [(2000, 30_000), (1, 77)]]:
        lengths = [last_rows(*each) for each in requests]
        Batch(ODD_CANDIDATES, "packed", "cuda", lengths).check(most_rows=8)


@pytest.mark.compiled
@pytest.mark.parametrize("into", [False, True])
def test_hisa_compile_opcheck(backend, into, opcheck):
    setting = ODD_CANDIDATES
    batch = Batch(setting, "split", backend.device, [[5119, 5120], [128]])
    for buffer in batch.cache.bytes():
        buffer.masked_fill_(buffer == 0xFF, 0)  # opcheck takes NaN for a difference
    if into:
        opcheck(OPS._hisa_indexer_paged_into, batch.run(), **batch.arguments())
    else:
        opcheck(OPS.hisa_indexer_paged, **batch.arguments())


@pytest.mark.compiled
@pytest.mark.usefixtures("no_stored_graphs")
def test_hisa_compile_a_dynamic_step_takes_new_lengths(backend):
    compiled = torch.compile(
        Step.run, backend=quick_compiler(backend.device), fullgraph=True, dynamic=True
    )
    chunk = 700 if backend.large else 5
    with torch._dynamo.config.patch(error_on_recompile=True):
        for requests in ([(4, 9000), (1, 1300), (3, 70)], [(1, 5000), (chunk, 7000), (2, 9)] * 2):
            step = Step(ODD_CANDIDATES, "packed", backend.device, requests)
            step.check(compiled(step, step.inputs, *step.held))


@pytest.mark.parametrize("out", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_topk": 6}, "block_topk must be None beside candidate_topk, got 6: pass block_"),
        ({"candidate_topk": 99}, "candidate_topk must be from 100 to 16384 .*, got 99"),
        ({"candidate_topk": 16_385}, "candidate_topk must be from 100 to 16384 .*, got 16385"),
    ],
)
def test_bad_settings_are_named(device, changes, message, out):
    good = good_arguments("packed", device) | {"block_topk": None, "candidate_topk": 100}
    with pytest.raises(ValueError, match=message):
        call(hisa_indexer_paged, good | ({} if out else {"out": None}) | changes)
