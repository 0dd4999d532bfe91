"""The CUDA plan of any call. No GPU is needed."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cann_ops_tilelang._cuda import ADA, HOPPER
from cann_ops_tilelang.attention.hisa.contract import BLOCK_SIZES, HEAD_DIMS, Settings
from cann_ops_tilelang.attention.hisa.cuda import shapes
from cann_ops_tilelang.attention.hisa.cuda.candidates import shapes as candidate_shapes
from cann_ops_tilelang.attention.hisa.cuda.plan import Schedule, Sizes
from cann_ops_tilelang.attention.hisa.cuda.planners import make_plan
from cann_ops_tilelang.attention.hisa.cuda.shapes import TILE
from cann_ops_tilelang.attention.hisa.widening import Widths


def lengths(most):
    """Small and large ones alike, and the largest."""
    return st.integers(0, most.bit_length() - 1).flatmap(lambda n: st.integers(1, 2**n)) | st.just(
        most
    )


@st.composite
def calls(draw):
    """Anything for which the docs bound the workspace."""
    paged = draw(st.booleans())
    size = draw(st.sampled_from((32, 64, 128) if paged else BLOCK_SIZES))
    block_topk = draw(st.none() | st.integers(2, 32_768 // size))
    if block_topk is None and not paged:
        size = TILE
    widths = Widths.of(
        draw(st.integers(1, 64) | st.just(64)),
        draw(st.sampled_from(HEAD_DIMS)),
        torch.float32 if paged else draw(st.sampled_from((torch.float32, torch.float8_e8m0fnu))),
        draw(st.sampled_from((torch.float32, torch.bfloat16))),
    )
    rows = draw(lengths(2**18))
    if paged:
        sizes = Sizes(rows, size * draw(lengths(2**24 // size)), draw(lengths(2**16)) + 1, True)
        widths = widths._replace(k=False)
    else:
        sizes = Sizes(rows, draw(lengths(2**21)), draw(st.just(0) | lengths(2**16)), False)
    return sizes, widths, Settings(size, block_topk, draw(lengths(8192)))


@settings(max_examples=600)
@given(call=calls(), arch=st.sampled_from((HOPPER, ADA)))
def test_property_the_workspace_is_bounded_and_large_enough(call, arch):
    sizes, _, setting = call
    schedule = Schedule()
    plan = make_plan(*call, schedule, arch, 132)
    assert plan.workspace.nbytes < 250 * 2**20
    scratch = plan.workspace.allocate(torch.empty(0, device="meta"))

    blocks = math.ceil(sizes.keys / setting.block_size)
    kept = min(blocks, setting.block_topk or blocks)
    widest = math.ceil(max(kept * setting.block_size, blocks) / TILE)
    pitch = max(widest, plan.min_pitch)
    if plan.max_short_keys < sizes.keys:
        assert (plan.exact, plan.few_rows, plan.fuses_plan) == (True, False, False)
        assert plan.max_short_keys >= setting.topk_tokens
        assert 0 < plan.long_group_rows * widest <= plan.capacity
        assert scratch.counters.numel() >= 2 * shapes.COUNTER_STRIDE
        pitch = min(math.ceil((plan.max_short_keys + setting.block_size - 1) / TILE), widest)
    else:
        assert not plan.long_group_rows
    round_rows = plan.capacity // (pitch * plan.group_rows) * plan.group_rows
    assert scratch.scores.numel() >= (plan.capacity + shapes.SPARE_TILES) * TILE
    assert sum(rows for _, rows, _ in plan.chunks) == sizes.rows
    for _, rows, rounds in plan.chunks[:1] + plan.chunks[-1:]:
        assert rows <= min(rounds * round_rows, scratch.table.shape[1])
        assert rows <= shapes.SEGMENT_ROWS * shapes.MAX_SEGMENTS
        assert rows * (3 * widest + 12) < 2**31

    if plan.splits > 1:
        assert len(scratch.split_lists) >= sizes.rows * plan.splits
    if plan.queues:
        rows = plan.queues.queue_rows
        if sizes.paged:
            requests = min(sizes.offsets - 1, 1 + math.ceil((rows - 1) / schedule.min_listed_rows))
            lists, regions = blocks * requests, blocks
        else:
            lists = regions = blocks + sizes.offsets
        assert lists < 2**21
        assert scratch.counters.shape[1] >= shapes.COUNTER_HEADER + lists * shapes.COUNTER_STRIDE
        work_items = rows * kept // schedule.item_rows + lists
        assert scratch.queue_entries.shape[1] >= regions * rows + work_items


@settings(max_examples=300)
@given(call=calls(), arch=st.sampled_from((HOPPER, ADA)))
def test_property_the_launches_for_many_rows_follow_the_rows_alone(call, arch):
    sizes, widths, setting = call
    sizes = sizes._replace(rows=sizes.rows + 132)
    plan = make_plan(sizes, widths, setting._replace(block_topk=None), Schedule(), arch, 132)
    assert len(plan.chunks) <= math.ceil(sizes.rows / 512)
    assert max(chunk.rounds for chunk in plan.chunks) <= 6


@pytest.mark.parametrize(
    ("rows", "keys", "rounds", "has_long_rows"),
    [
        (8192, 32_768, 5, False),
        (2048, 131_072, 5, False),
        (128, 2**20, 3, False),
        (8192, 131_072, 5, True),
        (8192, 2**20, 5, True),
        (200, 2**24, 1, True),
    ],
)
def test_only_calls_that_could_take_many_rounds_have_long_rows(rows, keys, rounds, has_long_rows):
    widths = Widths.of(64, 128, torch.float32, torch.float32)
    sizes = Sizes(rows, keys, 2, paged=True)
    plan = make_plan(sizes, widths, Settings(64, None), Schedule(), HOPPER, 132)
    assert [chunk.rounds for chunk in plan.chunks] == [rounds]
    assert plan.max_short_keys == (32_768 if has_long_rows else keys)
    assert plan.group_rows == 16


@settings(max_examples=600)
@given(call=calls(), count=lengths(16_384), arch=st.sampled_from((HOPPER, ADA)))
def test_property_the_workspace_of_candidates_is_bounded_and_large_enough(call, count, arch):
    sizes, widths, setting = call
    size = setting.block_size if sizes.paged else TILE
    setting = Settings(size, None, min(setting.topk_tokens, count), count)
    plan = make_plan(sizes, widths, setting, Schedule(), arch, 132)
    assert plan.workspace.nbytes < 250 * 2**20
    scratch = plan.workspace.allocate(torch.empty(0, device="meta"))
    assert scratch.scores.numel() >= (plan.capacity + shapes.SPARE_TILES) * TILE
    assert sum(rows for _, rows, _ in plan.chunks) == sizes.rows

    widest, (_, rows, rounds) = math.ceil(sizes.keys / TILE), plan.chunks[0]
    pitch = min(math.ceil((plan.max_short_keys + size - 1) / TILE), widest)
    assert rows <= rounds * (plan.capacity // (pitch * plan.group_rows) * plan.group_rows)
    if plan.estimating_step:
        assert len(scratch.stored_estimates) >= candidate_shapes.stored_tiles(plan.capacity, count)
        assert plan.splits == 1 or len(scratch.split_lists) >= rows * plan.splits
        assert rounds <= 4
    elif sizes.keys > 4 * count:
        filter_rows, capacity, splits = plan.candidates
        assert plan.max_short_keys == 4 * count
        assert 0 < plan.long_group_rows * widest <= capacity
        assert len(scratch.stored_estimates) >= candidate_shapes.stored_tiles(capacity, count)
        assert len(scratch.shortlists) == len(scratch.container_ends) == rows
        assert scratch.container_ends.shape[1] * 2**16 >= sizes.keys
        assert 8 * filter_rows <= candidate_shapes.cta_threads(arch)
        if splits > 1:
            assert len(scratch.rescored) == rows
            assert scratch.counters.numel() >= (2 + rows) * shapes.COUNTER_STRIDE
    else:
        assert (plan.long_group_rows, plan.fuses_plan) == (0, False)


@pytest.mark.parametrize("keys", [65_536, 2**20, 2**22])
def test_the_launches_of_candidates_follow_the_rows_alone(keys):
    widths = Widths.of(64, 128, torch.float32, torch.bfloat16)
    setting = Settings(64, None, 2048, 8192)
    plan = make_plan(Sizes(65_536, keys, 17, True), widths, setting, Schedule(), HOPPER, 132)
    assert [chunk[1:] for chunk in plan.chunks] == [(8192, 5)] * 8


@given(count=lengths(16_384))
def test_property_a_sampled_shortlist_is_expected_to_hold_the_candidates_and_to_fit(count):
    shift, rank, slack = candidate_shapes.Sampling.sparse(count)
    spread = 4 * math.sqrt(rank * (2**shift - 1) * 2**shift)
    assert count <= (rank << shift) - spread
    assert (rank + slack << shift) + spread <= candidate_shapes.list_capacity(count)
