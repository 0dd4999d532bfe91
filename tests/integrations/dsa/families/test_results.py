"""Each family against its stock code."""

import copy
import functools
import pickle
import sys

import peft
import pytest
import torch
from transformers import DynamicCache

from cann_ops_tilelang.integrations.transformers import enable_dsa, enable_mhc
from cann_ops_tilelang.integrations.transformers._dsa import latent
from tests.integrations.dsa.families.inputs import (
    DOTS,
    LENGTHS,
    each_family,
    families,
    on_a_gpu_and,
    pair,
    stock_model,
)
from tests.integrations.dsa.inputs import first_picks, indexed_layers, packed, selection_of
from tests.integrations.mhc.inputs import gradients
from tests.integrations.models import Watch, assert_generates_alike, assert_matches, batch, logits
from tests.levels import up_to_level


@each_family
@pytest.mark.usefixtures("tiny_chunks")
def test_logits_and_gradients_match_on_a_padded_batch(device, family):
    inputs = batch(device, (45, 22))

    def run(model):
        found = gradients(model, *inputs)
        if device == "cuda":  # In BF16, the error of a parameter with few numbers is luck.
            kinds = "self_attn.kv_", "self_attn.q_", ""
            parts = [[x.flatten() for name, x in found.items() if kind in name] for kind in kinds]
            found = [torch.cat(part) for part in parts]
        return logits(model, *inputs), found

    assert_matches(run, *pair(family, device))


@on_a_gpu_and(DOTS, "glm5_next")
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_chunked_prefill_and_decoding_match_with_any_padding(device, family, static):
    ids, mask = batch(device, LENGTHS)
    mask[1, 10:17] = mask[1, -3:] = 0
    chunks = [21, 18, 1, 4, 1]
    assert_matches(lambda model: logits(model, ids, mask, chunks, static), *pair(family, device))


@each_family
@pytest.mark.parametrize(
    "options",
    up_to_level(
        [{}],
        [],
        [{"cache_implementation": "static"}, {"num_beams": 2}, {"prefill_chunk_size": 19}],
    ),
    ids=lambda options: next(iter(options), "greedy"),
)
def test_generation_matches(family, options):
    assert_generates_alike(*pair(family), *batch(lengths=(22, 3)), **options)


@each_family
def test_the_cache_is_the_stock_one(family):
    (ours, stock), (ids, _) = pair(family), batch(lengths=(30, 30))
    caches = [model(ids[:, :21], use_cache=True).cache for model in (ours, stock)]
    for mine, theirs in zip(*(cache.layers for cache in caches), strict=True):
        for name in ("keys", "values", "compressed_states", "compression_tails"):
            stored = getattr(mine, name, None), getattr(theirs, name, None)
            torch.testing.assert_close(*stored, rtol=1e-4, atol=1e-4)


@each_family
def test_a_smaller_top_k_picks_the_stock_indexers_keys_up_to_fp8(device, family, monkeypatch):
    on_gpu = (256, 400) if family == "glm5_next" else (64, 150)
    topk, length = on_gpu if device == "cuda" else (32, 150)
    ours, stock = pair(family, device, index_topk=topk)
    size = stock.config.get_text_config().index_group_size
    ids, mask = batch(device, (length, length - 27))
    modeling, scored = sys.modules[type(stock).__module__], []
    select = getattr(modeling, selection_of(modeling))

    def recording(scores, *arguments, **keywords):
        scored.append(scores.repeat_interleave(size, 2))
        return select(scores, *arguments, **keywords)

    monkeypatch.setattr(modeling, selection_of(modeling), recording)
    run = functools.partial(logits, ids=ids, mask=mask)
    got, expected = first_picks(ours, run), first_picks(stock, run)
    assert torch.equal((got >= 0).sum(2), (expected >= 0).sum(2))
    assert torch.equal(got[..., : size - 1], expected[..., topk:])  # the incomplete pool
    for row, padding in enumerate((0, 27)):
        full = slice(padding + topk, None)
        scores, chosen = scored[0][row, full], (got[..., size - 1 :], expected[..., :topk])
        mine, theirs = (scores.gather(1, x[row, full].long() - padding) for x in chosen)
        # E4M3 rounds each operand by up to 1/16, and by a quarter of that on average.
        assert (mine.amin(1) >= theirs.amin(1) - 0.25 * scores[:, :topk].std(1)).all()
        assert (mine >= theirs.amin(1, True)).float().mean() > 0.97


@each_family
@pytest.mark.parametrize("marks", up_to_level(["positions"], [], ["offsets"]))
def test_packed_documents_are_each_as_if_alone(device, family, marks):
    """With a mask or a cache, the stock code joins those that only positions tell apart."""
    (ours, stock), lengths = pair(family, device), (19, 1, 6, 23)
    inputs = packed(device, lengths)
    if marks == "positions":
        inputs |= {"cu_seq_lens_q": None, "attention_mask": torch.ones_like(inputs["input_ids"])}

    @torch.no_grad()
    def run(model):
        if model is ours:
            return model(**inputs).logits.float()
        return torch.cat(
            [model(x).logits.float() for x in inputs["input_ids"].split(lengths, 1)], 1
        )

    assert_matches(run, ours, stock)


def test_sliding_layers_keep_documents_apart_after_a_cached_prefix():
    (ours, stock), (ids, _) = pair(DOTS), batch(lengths=(30,))
    cache, positions = DynamicCache(config=stock.config), torch.arange(30)[None] % 24
    ours(ids[:, :20], cache=cache)
    got = ours(ids[:, 20:], position_ids=positions[:, 20:], cache=cache).logits
    expected = torch.cat([stock(x).logits for x in ids.split(24, 1)], 1)[:, 20:]
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_the_positions_of_a_video_begin_no_document():
    (ours, stock), (ids, _) = pair("hy_v4_vl"), batch(lengths=(34,))
    video = stock.model.get_vision_position_ids(3, torch.tensor([2, 2, 2]))
    text = torch.arange(3).expand(3, -1), (video.max() + 1 + torch.arange(2)).expand(3, -1)
    positions = torch.cat((text[0], video, text[1]), 1)[:, None]
    got = ours(ids, position_ids=positions.repeat(1, 1, 2)).logits
    expected = torch.cat([stock(x, position_ids=positions).logits for x in ids.split(17, 1)], 1)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_narrow_keys_are_widened_for_the_kernels(monkeypatch):
    monkeypatch.setattr(latent, "has_kernel_limits", lambda _: True)
    with Watch() as watch:
        assert_matches(lambda model: gradients(model, *batch(lengths=(20, 9))), *pair("axk2"))
    assert watch.calls["_sparse_mla_forward"][0][1].shape == (2, 20, 512)


@families("axk2")
@pytest.mark.usefixtures("tiny_chunks")
def test_adapters_on_every_projection_match(family):
    stock = stock_model(family)
    layers = tuple(f"layers.{layer.layer_idx}.self_attn." for layer in indexed_layers(stock))
    linear = [name for name, x in stock.named_modules() if isinstance(x, torch.nn.Linear)]
    targets = [name for name in linear if any(layer in name for layer in layers)]
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    stock = peft.get_peft_model(stock, config)
    inputs = batch(lengths=(45, 22))
    assert_matches(lambda x: gradients(x, *inputs), enable_dsa(copy.deepcopy(stock)), stock)


@pytest.mark.usefixtures("tiny_chunks")
def test_a_bias_beside_sinks_takes_the_stock_codes_way(device):
    stock, inputs = stock_model("hy_v4", device), batch(device, (45, 22))
    projection = stock.model.layers[0].self_attn.kv_b_proj
    projection.bias = torch.nn.Parameter(torch.randn_like(projection.weight[:, 0]))
    with pytest.warns(UserWarning, match="kv_b_proj has a bias, in a layer with sinks"):
        assert_matches(lambda x: logits(x, *inputs), enable_dsa(copy.deepcopy(stock)), stock)


@pytest.mark.parametrize("family", up_to_level(["hy_v4", "glm5_next"], [], ["hy_v4_vl"]))
@pytest.mark.parametrize("calls", [(enable_dsa, enable_mhc), (enable_mhc, enable_dsa)], ids="<>")
def test_enable_mhc_composes_in_either_order(family, calls):
    stock, inputs = stock_model(family), packed("cpu", (13, 9))
    ours = calls[1](calls[0](copy.deepcopy(stock)))
    with Watch() as watch, torch.no_grad():
        got = ours(**inputs).logits
    assert {"hisa_indexer", "_sparse_mla_forward", "mhc_post"} <= watch.calls.keys()
    expected = torch.cat([stock(x).logits for x in inputs["input_ids"].split((13, 9), 1)], 1)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


@families(DOTS)
def test_the_state_and_the_names_stay_and_a_pickle_keeps_the_change(family):
    ours, stock = pair(family)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    other = enable_dsa(pickle.loads(pickle.dumps(ours)))
    assert list(map(type, other.modules())) == list(map(type, ours.modules()))
    names = [[type(module).__name__ for module in model.modules()] for model in (ours, stock)]
    assert names[0] == names[1]


@pytest.mark.compiled
@pytest.mark.usefixtures("fresh_compiler")
@families("hy_v4")
def test_prefill_and_decoding_compile_whole(family):
    """But for GLM-5.3's prefill, whose search for documents breaks the graph."""
    (ours, stock), (ids, mask) = pair(family), batch(lengths=(20, 13))
    eager, compiled = ours.forward, torch.compile(ours.forward, backend="eager", fullgraph=True)

    def forward(ids, **keywords):
        return (eager if family == "glm5_next" and ids.shape[1] > 1 else compiled)(ids, **keywords)

    ours.forward = forward
    assert_matches(lambda model: logits(model, ids, mask, [19, 1], static=True), ours, stock)
