"""GLM-5.3's pooled index keys, on the inputs that break such pooling."""

import functools

import pytest
import torch
from transformers import DynamicCache

from cann_ops_tilelang.integrations.transformers import enable_dsa
from tests.integrations.dsa.families.inputs import pair
from tests.integrations.dsa.inputs import first_picks
from tests.integrations.models import Watch, assert_generates_alike, assert_matches, batch, logits

# Its first layer's input is the embedding, so equal tokens give it equal bits.
ONE_LAYER = {
    "num_hidden_layers": 1,
    "layer_types": ["indexed_attention"],
    "indexer_types": ["full"],
    "mlp_layer_types": ["dense"],
}
glm = functools.partial(pair, "glm5_next", **ONE_LAYER)


@pytest.mark.parametrize("size", [4, 128])
@pytest.mark.parametrize("has_tail", [True, False])
def test_prompts_that_end_around_a_pools_end(size, has_tail):
    """Their padding is no multiple of the size either."""
    models = glm(index_kpool=size, index_kpool_always_select_tail=has_tail)
    inputs = batch(lengths=(size + 2, size + 1, size, size - 1))
    for chunks in (None, [size + 2]):
        assert_matches(lambda model, chunks=chunks: logits(model, *inputs, chunks), *models)


@pytest.mark.parametrize("settings", [{}, {"block_topk": 2}, {"candidate_topk": 5}], ids=str)
def test_a_documents_picks_depend_on_neither_padding_nor_neighbours_nor_chunks(settings):
    model = enable_dsa(glm(index_kpool=2, index_topk=8)[0], k_block_size=32, **settings)
    ids, mask = batch(lengths=(221, 190))
    alone = first_picks(model, lambda model: logits(model, ids[1:, 31:], mask[1:, 31:]))[0]

    def from_token(first, picks):
        own = picks[first : first + 190]
        return own.where(own < 0, own - first)

    for chunks, static in ((None, False), ([34, 1, 1, 1, 182, 1, 1], False), ([100, 121], True)):
        run = functools.partial(logits, ids=ids, mask=mask, chunks=chunks, static=static)
        picks = first_picks(model, run)[1]
        assert torch.equal(from_token(31, picks), alone)
        assert (picks[:31] == -1).all()
    positions = torch.cat([torch.arange(length) for length in (6, 25, 190)])[None]
    for marks in ({"position_ids": positions}, {"cu_seq_lens_q": torch.tensor([0, 6, 31, 221])}):
        together = first_picks(model, lambda model, marks=marks: model(ids[1:], **marks))[0]
        assert torch.equal(from_token(31, together), alone)

    exact = first_picks(enable_dsa(model), lambda model: logits(model, ids[1:, 31:], mask[1:, 31:]))
    assert torch.equal(exact[0], alone) == (not settings)


def test_padded_rows_with_documents_of_their_own():
    (ours, stock), (ids, mask) = pair("glm5_next"), batch(lengths=(24, 19))
    lengths = 7, 17, 5, 1, 13
    positions = torch.zeros_like(ids)
    positions[mask.bool()] = torch.cat([torch.arange(length) for length in lengths])
    output = ours(ids, attention_mask=mask, position_ids=positions)
    expected = torch.cat([stock(x[None]).logits[0] for x in ids[mask.bool()].split(lengths)])
    torch.testing.assert_close(output.logits[mask.bool()], expected, rtol=1e-4, atol=1e-4)
    assert output.cache is None


def test_drafts_that_pass_a_pools_end_and_are_rejected_leave_nothing():
    (ours, _), (ids, _) = glm(index_topk=8), batch(lengths=(30, 30))
    cache = DynamicCache(config=ours.config)
    cache.activate_past_recording()
    ours(torch.cat((ids[:1, :18], ids[1:, :7]), 1), cache=cache)
    cache.crop(-7)
    got = first_picks(ours, lambda model: model(ids[:1, 18:], cache=cache))
    assert torch.equal(got, first_picks(ours, lambda model: model(ids[:1]))[:, 18:])


def test_generation_with_drafts_matches():
    assert_generates_alike(*glm(), *batch(lengths=(150,)), prompt_lookup_num_tokens=5)


def test_no_tensor_has_an_axis_of_queries_and_one_of_pools():
    inputs = batch(lengths=(600,))
    for model, expected in zip(glm(index_kpool=2, index_topk=16), (False, True), strict=True):
        with Watch() as watch:
            logits(model, *inputs)
        assert watch.saw_a_square(300) == expected
