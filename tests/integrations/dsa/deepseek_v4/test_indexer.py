"""The picks among DeepSeek-V4's entries."""

import functools

import pytest
import torch

from cann_ops_tilelang.integrations.transformers import enable_dsa
from tests.integrations.dsa.deepseek_v4.inputs import CSA, indexer_of, pair, picks_of, stock_model
from tests.integrations.models import assert_matches, batch, logits


def test_a_smaller_top_k_picks_the_stock_entries_up_to_fp8_and_attends_to_them(device):
    topk, length = (512, 2600) if device == "cuda" else (24, 200)
    ours, stock = pair(device, layer_types=[CSA], index_topk=topk)
    ids, mask = batch(device, (length, length - 77))
    run, scored = functools.partial(logits, ids=ids, mask=mask), []
    with indexer_of(stock).scorer.register_forward_hook(lambda _, __, x: scored.append(x)):
        got, expected = picks_of(ours, run), picks_of(stock, run)
    assert torch.equal((got >= 0).sum(2), (expected >= 0).sum(2))
    for row, padding in enumerate((0, 77)):
        full = slice(padding + 4 * topk, None)
        scores = scored[0][row, full]
        mine, theirs = (scores.gather(1, x[row, full].long()) for x in (got, expected))
        # E4M3 rounds each operand by up to 1/16, and by a quarter of that on average.
        assert (mine.amin(1) >= theirs.amin(1) - 0.25 * scores[:, :topk].std(1)).all()
        assert (mine >= theirs.amin(1, True)).float().mean() > 0.97

    indexer_of(stock).register_forward_hook(lambda *_: got.long())
    assert_matches(run, ours, stock)


@pytest.mark.parametrize("settings", [{}, {"block_topk": 2}, {"candidate_topk": 12}], ids=str)
def test_a_sequences_picks_depend_on_neither_padding_nor_neighbours_nor_chunks(settings):
    model = stock_model(layer_types=[CSA], index_topk=8)
    ids, mask = batch(lengths=(331, 290))
    by_itself = functools.partial(logits, ids=ids[1:, 41:], mask=mask[1:, 41:])
    exact = picks_of(enable_dsa(model), by_itself)[0]
    alone = picks_of(enable_dsa(model, k_block_size=32, **settings), by_itself)[0]
    assert torch.equal(exact, alone) == (not settings)

    run = functools.partial(logits, ids=ids, mask=mask, chunks=[150, 180, 1], static=True)
    picks = picks_of(model, run)[1]
    assert torch.equal(picks[41:], alone)
    assert (picks[:41] == -1).all()

    positions = (mask.cumsum(1) - 1)[mask.bool()][None]
    together = picks_of(model, lambda x: x(ids[mask.bool()][None], position_ids=positions))[0, 331:]
    assert torch.equal(together.where(together < 0, together - 331 // 4), alone)
