"""`enable_dsa` against the stock code."""

import copy
import functools
import pickle

import pytest
import torch
from transformers import DataCollatorWithFlattening, DynamicCache

from cann_ops_tilelang.integrations.transformers import enable_dsa
from tests.integrations.dsa.inputs import (
    LENGTHS,
    both_families,
    first_picks,
    packed,
    pair,
)
from tests.integrations.models import (
    Watch,
    assert_generates_alike,
    assert_matches,
    batch,
    build,
    logits,
)


@both_families
@pytest.mark.usefixtures("short_chunks")
def test_logits_match_on_a_left_padded_batch(device, family):
    assert_matches(lambda model: logits(model, *batch(device, LENGTHS)), *pair(family, device))


def test_blocks_that_hold_every_key_match(device):
    ours, stock = pair(device=device)
    enable_dsa(ours, block_topk=64)
    assert_matches(lambda model: logits(model, *batch(device, LENGTHS), [149, 1]), ours, stock)


@both_families
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_chunked_prefill_and_decoding_match_with_any_padding(device, family, static):
    ids, mask = batch(device, LENGTHS)
    mask[1, 60:80] = mask[1, -9:] = 0
    chunks = [70, 74, 1, 4, 1]
    assert_matches(lambda model: logits(model, ids, mask, chunks, static), *pair(family, device))


@both_families
@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static"}, {"num_beams": 2}, {"prefill_chunk_size": 64}],
    ids=lambda options: next(iter(options), "greedy"),
)
def test_generation_matches(family, options):
    assert_generates_alike(*pair(family), *batch(lengths=LENGTHS), **options)


def test_drafts_that_are_checked_and_cropped_match():
    ids, mask = batch(lengths=(300,))
    assert_generates_alike(*pair(), ids, mask, prompt_lookup_num_tokens=3)


def test_the_cache_is_the_stock_one():
    (ours, stock), (ids, _) = pair(), batch(lengths=(50, 50))
    for first, second in ((ours, stock), (stock, ours)):
        cache = DynamicCache(config=stock.config)
        first(ids[:, :40], cache=cache)
        rest = second(ids[:, 40:], cache=cache).logits
        torch.testing.assert_close(rest, stock(ids).logits[:, 40:], rtol=1e-4, atol=1e-4)


@both_families
@pytest.mark.usefixtures("short_chunks")
def test_gradients_match_on_packed_sequences_and_with_checkpointing(device, family):
    inputs = packed(device, (150, 1, 91))

    def gradients(model):
        model.activation_checkpointing_enable()
        model.train()(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
        found = {name: x.grad for name, x in model.named_parameters()}
        assert all((x is None) == ("indexer" in name) for name, x in found.items())
        model.zero_grad()
        return {name: 100 * x.float() for name, x in found.items() if x is not None}

    assert_matches(gradients, *pair(family, device))


@both_families
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.usefixtures("short_chunks")
def test_documents_that_only_their_positions_tell_apart_are_each_as_if_alone(
    device, family, use_cache
):
    (ours, stock), (ids, _) = pair(family, device), batch(device, (260,))
    documents = ids[0].split([64, 64, 1, 1, 130])
    collate = DataCollatorWithFlattening(position_ids_start=0 if use_cache else 2)
    inputs = collate([{"input_ids": each.tolist()} for each in documents])
    positions = inputs["position_ids"].to(device)

    @torch.no_grad()
    def run(model):
        if model is ours:
            return model(ids, position_ids=positions, use_cache=use_cache).logits.float()
        parts = zip(documents, positions.split(list(map(len, documents)), 1), strict=True)
        return torch.cat([model(x[None], position_ids=at).logits.float() for x, at in parts], 1)

    assert_matches(run, ours, stock)


def test_positions_begin_a_document_only_where_a_real_tokens_falls():
    """Those of padding may be anything, and a gap is no new document."""
    model, (ids, _) = enable_dsa(build("deepseek_v32")), batch(lengths=(8, 8))
    mask = torch.tensor([[0, 0, 1, 1, 0, 1, 1, 1], [1, 1, 0, 1, 1, 1, 0, 0]])
    positions = torch.tensor([[1, 1, 0, 1, 0, 2, 9, 10], [0, 1, 9, 0, 1, 1, 0, 0]])
    picks = first_picks(model, lambda model: model(ids, mask, positions))
    assert [[row[row >= 0].tolist() for row in each] for each in picks] == [
        [[], [], [2], [2, 3], [], [2, 3, 5], [2, 3, 5, 6], [2, 3, 5, 6, 7]],
        [[0], [0, 1], [], [3], [3, 4], [5], [], []],
    ]


@both_families
@pytest.mark.parametrize("autocast", [False, True], ids=["model", "autocast"])
def test_fp16_is_no_further_from_fp32_than_bf16_is(device, family, autocast):
    exact, (ids, mask) = build(family, device).float(), batch(device, LENGTHS)
    ours = enable_dsa(copy.deepcopy(exact) if autocast else copy.deepcopy(exact).half())

    def run(model):
        found = logits(model, ids, mask, [149, 1])
        weight = model.model.layers[0].self_attn.kv_a_proj_with_mqa.weight
        loss = model(ids[:2], labels=ids[:2]).loss
        return found, torch.autograd.grad(256 * loss, weight)[0].float()

    with torch.autocast(device, torch.float16, enabled=autocast):
        got = run(ours)
    for mine, theirs, right in zip(
        got, run(copy.deepcopy(exact).bfloat16()), run(exact), strict=True
    ):
        assert (mine - right).norm() <= (theirs - right).norm()


def test_no_tensor_has_an_axis_of_queries_and_one_of_keys():
    inputs = batch(lengths=(400, 333))
    for model, expected in zip(pair(index_topk=16), (False, True), strict=True):
        with Watch() as watch:
            logits(model, *inputs)
        assert watch.saw_a_square(333) == expected


def test_no_other_model_changes_and_nothing_that_is_saved(tmp_path):
    model, inputs = build("glm_moe_dsa", index_topk=16), batch(lengths=(150,))
    other = type(model)(model.config).eval()
    before, state = logits(other, *inputs), copy.deepcopy(model.state_dict())
    stock_logits = logits(model, *inputs)
    assert enable_dsa(model, block_topk=2, k_block_size=32) is model
    assert torch.equal(logits(other, *inputs), before)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(logits(pickle.loads(pickle.dumps(model)), *inputs), logits(model, *inputs))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path), *inputs), stock_logits)


def test_layers_that_a_device_map_has_wrapped_change_too():
    model = build("deepseek_v32")
    for module in model.modules():  # as accelerate does
        module._old_forward = module.forward
        module.forward = functools.partial(
            lambda module, *args, **kwargs: module._old_forward(*args, **kwargs), module
        )
    with Watch() as watch:
        logits(enable_dsa(model), *batch(lengths=(20,)))
    assert len(watch.calls["hisa_indexer"]) == len(watch.calls["_sparse_mla_forward"]) == 2


def test_fp32_weights_train_under_autocast(device):
    stock, (ids, _) = build("deepseek_v32", device).float(), batch(device, (90, 90))

    def gradient(model, lowered=True):
        with torch.autocast(device, torch.bfloat16, enabled=lowered):
            loss = model(ids, labels=ids).loss
        return torch.autograd.grad(loss, model.model.layers[0].self_attn.kv_b_proj.weight)[0]

    exact = gradient(stock, lowered=False)
    ours = gradient(enable_dsa(copy.deepcopy(stock)))
    assert (ours - exact).norm() <= 1.5 * (gradient(stock) - exact).norm()
