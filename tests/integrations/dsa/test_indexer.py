"""The picks of the indexer that `enable_dsa` puts in, and its rotation."""

import functools
import sys

import pytest
import torch

from cann_ops_tilelang import hisa_recall, quantize_fp8
from cann_ops_tilelang.integrations.transformers import enable_dsa
from cann_ops_tilelang.integrations.transformers._dsa.hadamard import hadamard
from tests.integrations.dsa.inputs import both_families, first_picks, packed, pair
from tests.integrations.models import Watch, assert_matches, batch, build, logits


@both_families
def test_a_smaller_top_k_picks_the_stock_indexers_keys_up_to_fp8(device, family, monkeypatch):
    topk, length = (2048, 2600) if device == "cuda" else (32, 200)
    ours, stock = pair(family, device, index_topk=topk)
    ids, mask = batch(device, (length, length - 77))
    run = functools.partial(logits, ids=ids, mask=mask)
    modeling, scored = sys.modules[type(stock).__module__], []
    select = modeling.select_indexer_tokens

    def recording(scores, *arguments, **keywords):
        scored.append(scores)
        return select(scores, *arguments, **keywords)

    monkeypatch.setattr(modeling, "select_indexer_tokens", recording)
    got, expected = first_picks(ours, run), first_picks(stock, run)
    assert torch.equal((got >= 0).sum(2), (expected >= 0).sum(2))
    for row, padding in enumerate((0, 77)):
        full = slice(padding + topk, None)
        scores = scored[0][row, full]
        mine, theirs = (scores.gather(1, x[row, full].long() - padding) for x in (got, expected))
        # E4M3 rounds each operand by up to 1/16, and by a quarter of that on average.
        assert (mine.amin(1) >= theirs.amin(1) - 0.25 * scores[:, :topk].std(1)).all()
        assert (mine >= theirs.amin(1, True)).float().mean() > 0.97


@both_families
def test_with_the_same_picks_the_stock_attention_agrees(device, family):
    topk, length = (2048, 2300) if device == "cuda" else (16, 150)
    ours, stock = pair(family, device, index_topk=topk)
    inputs, recorded = batch(device, (length, length - 77)), {}
    indexers = [name for name, _ in ours.named_modules() if name.endswith("indexer")]
    for name in indexers:
        ours.get_submodule(name).register_forward_hook(
            lambda _, __, picks, name=name: recorded.setdefault(name, picks)
        )
        stock.get_submodule(name).register_forward_hook(lambda *_, name=name: recorded[name])
    assert_matches(lambda model: logits(model, *inputs), ours, stock)


@pytest.mark.parametrize("settings", [{}, {"block_topk": 3}, {"candidate_topk": 30}], ids=str)
def test_a_sequences_picks_depend_on_neither_padding_nor_neighbours_nor_chunks(settings):
    model = enable_dsa(build("deepseek_v32", index_topk=24), k_block_size=32, **settings)
    lengths = 301, 250, 77
    ids, mask = batch(lengths=lengths)
    alone = first_picks(model, lambda model: logits(model, ids[1:2, 51:], mask[1:2, 51:]))[0]

    def from_token(first, picks):
        own = picks[first : first + 250]
        return own.where(own < 0, own - first)

    for chunks, static in ((None, False), ([100, 199, 1, 1], False), ([150, 151], True)):
        run = functools.partial(logits, ids=ids, mask=mask, chunks=chunks, static=static)
        picks = first_picks(model, run)[1]
        assert torch.equal(from_token(51, picks), alone)
        assert (picks[:51] == -1).all()
    for offsets in ({}, {"cu_seq_lens_q": None}):
        inputs = (
            packed("cpu", (5, 296, 250, 3, 74)) | offsets | {"input_ids": ids[mask.bool()][None]}
        )
        together = first_picks(model, lambda model, inputs=inputs: model(**inputs))[0]
        assert torch.equal(from_token(301, together), alone)

    exact = first_picks(
        enable_dsa(model), lambda model: logits(model, ids[1:2, 51:], mask[1:2, 51:])
    )
    assert torch.equal(exact[0], alone) == (not settings)


def test_candidates_leave_the_short_rows_exact_and_find_most_picks_of_the_others(device):
    topk, count, length = (2048, 8192, 34_000) if device == "cuda" else (16, 64, 600)
    model = build("deepseek_v32", device, index_topk=topk, num_hidden_layers=1)
    ids, mask = batch(device, (length,))
    run = functools.partial(logits, ids=ids, mask=mask)
    exact = first_picks(enable_dsa(model), run)[0]
    picks = first_picks(enable_dsa(model, candidate_topk=count), run)[0]
    assert torch.equal(picks[: 4 * count], exact[: 4 * count])
    assert 0.7 < hisa_recall(picks[4 * count :], exact[4 * count :]) < 1


@pytest.mark.parametrize("settings", [{}, {"candidate_topk": 16}], ids=str)
@pytest.mark.parametrize("offsets", [{}, {"cu_seq_lens_q": None}], ids=str)
def test_packed_documents_make_nothing_of_queries_times_keys(settings, offsets):
    """Their windows are all that the op needs to keep its own work as small."""
    model = enable_dsa(build("deepseek_v32", index_topk=16), **settings)
    with Watch() as watch, torch.no_grad():
        model(**packed("cpu", (70,) * 16) | offsets)
    assert not watch.saw_a_square(1000)
    *_, starts, ends = watch.calls["hisa_indexer"][0][:6]
    assert (ends - starts).tolist() == [*range(1, 71)] * 16


@pytest.mark.parametrize("size", [32, 64, 128])
def test_the_rotation_is_sylvesters_hadamard_matrix(device, size):
    expected = torch.ones(1, 1)
    while len(expected) < size:
        expected = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), expected)
    torch.testing.assert_close(hadamard(torch.eye(size, device=device)).cpu(), expected / size**0.5)


def test_the_indexer_rounds_rotated_queries_and_keys():
    """At position 0, RoPE changes nothing."""
    model, (ids, _), given = enable_dsa(build("deepseek_v32")), batch(lengths=(1,)), []
    indexer = model.model.layers[0].self_attn.indexer
    for module in (indexer.wq_b, indexer.k_norm):
        module.register_forward_hook(lambda _, __, out: given.append(out.view(-1, 32)))
    with Watch() as watch:
        model(ids)
    q, k, *_ = watch.calls["hisa_indexer"][0]
    for got, plain in zip((k, q[0]), given, strict=True):
        assert torch.equal(got.float(), quantize_fp8(hadamard(plain))[0].float())
