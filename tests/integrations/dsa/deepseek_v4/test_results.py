"""`enable_dsa` against the stock DeepSeek-V4."""

import copy
import pickle

import pytest
import torch
from transformers import DynamicCache, StaticCache

from cann_ops_tilelang.attention.mla import contract as mla
from cann_ops_tilelang.integrations.transformers import enable_dsa, enable_mhc
from tests.integrations.dsa.deepseek_v4.inputs import (
    CSA,
    HCA,
    LENGTHS,
    SLIDING,
    lengths_on,
    pair,
    stock_model,
)
from tests.integrations.dsa.inputs import packed
from tests.integrations.models import Watch, assert_generates_alike, assert_matches, batch, logits


def gradients(model, ids, mask):
    """All in one vector, but for the indexers', which the language model's loss never reaches."""
    labels = ids.masked_fill(mask.roll(1, 1) * mask == 0, -100)
    model.train()(ids, mask, labels=labels, use_cache=False).loss.backward()
    found = {name: x.grad for name, x in model.named_parameters() if "self_attn" in name}
    assert all((x is None) == ("indexer" in name) for name, x in found.items())
    model.zero_grad()
    found = [100 * x.flatten().float() for x in found.values() if x is not None]
    return torch.cat(found)


@pytest.mark.usefixtures("short_chunks")
def test_logits_and_gradients_match_on_a_left_padded_batch(device):
    inputs, (ours, stock) = batch(device, lengths_on(device)), pair(device)
    ours.activation_checkpointing_enable()
    assert_matches(lambda x: (logits(x, *inputs), gradients(x, *inputs)), ours, stock)


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_chunked_prefill_and_decoding_match_with_any_padding(device, static):
    ids, mask = batch(device, lengths_on(device))
    mask[1, 21:30] = mask[1, -3:] = 0
    chunks = [1, 6, 30, ids.shape[1] - 43, 1, 4, 1]
    assert_matches(lambda model: logits(model, ids, mask, chunks, static), *pair(device))


@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static"}, {"num_beams": 2}, {"prefill_chunk_size": 30}],
    ids=lambda options: next(iter(options), "greedy"),
)
def test_generation_matches(options):
    assert_generates_alike(*pair(), *batch(lengths=(45, 10)), **options)


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_the_cache_is_the_stock_one(static):
    (ours, stock), (ids, mask), caches = pair(), batch(lengths=(50, 39)), []
    for model in (ours, stock):
        caches.append(
            StaticCache(stock.config, 60) if static else DynamicCache(config=stock.config)
        )
        with torch.no_grad():
            model(ids[:, :43], mask[:, :43], cache=caches[-1])
            model(ids[:, 43:], mask, cache=caches[-1])
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        names = "keys", "values", "compressed_states", "compression_tails"
        mine, theirs = ([getattr(layer, name, {}) for name in names] for layer in layers)
        torch.testing.assert_close(mine, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens_q"])
@pytest.mark.usefixtures("short_chunks")
def test_packed_documents_are_each_as_if_alone(device, marks):
    lengths = (131, 1, 3, 128, 6, 260) if device == "cuda" else (35, 1, 3, 16, 6, 180)
    (ours, stock), inputs = pair(device), packed(device, lengths)
    ids = inputs["input_ids"]

    def run(model):
        if model is ours:
            found = model(ids, **{marks: inputs[marks]}).logits.float()
        else:
            found = torch.cat([model(x).logits for x in ids.split(lengths, 1)], 1).float()
        weights = [x for name, x in model.named_parameters() if "compressor.kv_proj" in name]
        return found.detach(), [x.float() for x in torch.autograd.grad(found.std(), weights)]

    assert_matches(run, ours, stock)


def test_documents_and_padding_in_one_row():
    (ours, stock), (ids, _) = pair(), batch(lengths=(50, 50))
    mask = (torch.arange(50) >= torch.tensor([[0], [3]])) & (torch.arange(50) < 47)
    positions = torch.cat((torch.arange(22), torch.arange(28))) - torch.tensor([[0], [3]]) * (
        torch.arange(50) < 22
    )
    with torch.no_grad():
        together = ours(ids, mask, positions.clamp(min=0)).logits
        for row, start, end in (0, 0, 22), (0, 22, 47), (1, 3, 22), (1, 22, 47):
            alone = stock(ids[row, None, start:end]).logits[0]
            torch.testing.assert_close(together[row, start:end], alone, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layer_type", [SLIDING, HCA])
def test_a_model_of_one_type_of_layer_finds_the_stock_positions(layer_type):
    ids, mask = batch(lengths=(40, 33))
    mask[0, 20:25] = 0
    models = pair(layer_types=[layer_type])
    assert_matches(lambda model: model(ids, mask).logits[mask.bool()], *models)


@pytest.mark.parametrize(
    "rope", [{"rope_type": "dynamic"}, {"rope_type": "yarn", "original_max_position_embeddings": 8}]
)
def test_scaled_rope_matches(rope):
    settings = {"rope_parameters": rope | {"factor": 4.0}, "max_position_embeddings": 32}
    models, inputs = pair(layer_types=[CSA], **settings), batch(lengths=LENGTHS[:2])
    assert_matches(lambda model: logits(model, *inputs, [69, 1]), *models)


def test_layers_in_the_stock_model_match():
    stock, inputs = stock_model(), batch(lengths=LENGTHS)
    ours = copy.deepcopy(stock)
    enable_dsa(ours.model.layers)
    assert_matches(lambda model: logits(model, *inputs, [30, 39, 1]), ours, stock)


def test_more_entries_than_one_list_holds_are_taken_in_parts(monkeypatch):
    monkeypatch.setattr(mla, "MAX_INDICES", 4)
    models = pair(layer_types=[HCA], sliding_window=3, compress_rates={CSA: 4, HCA: 6})
    inputs = batch(lengths=LENGTHS)
    assert_matches(lambda model: (logits(model, *inputs), gradients(model, *inputs)), *models)


@pytest.mark.parametrize("calls", [(enable_dsa, enable_mhc), (enable_mhc, enable_dsa)])
def test_it_composes_with_enable_mhc(calls):
    stock, inputs = stock_model(), batch(lengths=(40, 33))
    ours = calls[1](calls[0](copy.deepcopy(stock)))
    with Watch() as watch:
        assert_matches(lambda model: logits(model, *inputs, [39, 1]), ours, stock)
    assert {"hisa_indexer", "mhc_post"} <= watch.calls.keys()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_no_tensor_has_two_axes_of_tokens(cache):
    ids, mask = batch(lengths=(290, 283))
    options = {"attention_mask": mask, "max_new_tokens": 1, "cache_implementation": cache}
    for model, expected in zip(pair(layer_types=[CSA], index_topk=8), (False, True), strict=True):
        with Watch() as watch:
            model.generate(ids, **options)
        assert watch.saw_a_square(283) == expected


def test_nothing_that_is_saved_changes(tmp_path):
    model, inputs = stock_model(index_topk=4), batch(lengths=(40,))
    state, before = copy.deepcopy(model.state_dict()), logits(model, *inputs)
    enable_dsa(model)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(logits(pickle.loads(pickle.dumps(model)), *inputs), logits(model, *inputs))
    assert len(model(*inputs, output_hidden_states=True).hidden_states) == 4
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path), *inputs), before)


@pytest.mark.parametrize("autocast", [False, True], ids=["model", "autocast"])
def test_fp16_is_no_further_from_fp32_than_bf16_is(device, autocast):
    exact, inputs = stock_model(device).float(), batch(device, lengths_on(device)[1:3])
    ours = enable_dsa(copy.deepcopy(exact) if autocast else copy.deepcopy(exact).half())
    chunks = [inputs[0].shape[1] - 1, 1]
    with torch.autocast(device, torch.float16, enabled=autocast):
        got = logits(ours, *inputs, chunks)
    right, theirs = (logits(x, *inputs) for x in (exact, copy.deepcopy(exact).bfloat16()))
    assert (got - right).norm() <= (theirs - right).norm()
