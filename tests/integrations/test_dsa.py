"""`enable_dsa` against the stock code."""

import copy
import functools
import pickle
import re
import sys

import pytest
import torch
from transformers import DataCollatorWithFlattening, DynamicCache

from cann_ops_tilelang import quantize_fp8
from cann_ops_tilelang.integrations.transformers import _dsa_hadamard, enable_dsa
from cann_ops_tilelang.integrations.transformers._dsa_hadamard import hadamard
from tests.integrations.models import (
    Watch,
    assert_generates_alike,
    assert_matches,
    batch,
    build,
    logits,
)

both_families = pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
LENGTHS = 150, 150, 91, 9


def pair(family="deepseek_v32", device="cpu", **changes):
    stock = build(family, device, **changes)
    return enable_dsa(copy.deepcopy(stock)), stock


def first_picks(model, run):
    """Those of the first layer, whose input no attention has touched."""
    found = []
    indexer = model.model.layers[0].self_attn.indexer
    with indexer.register_forward_hook(lambda _, __, picks: found.append(picks)):
        run(model)
    return torch.cat(found, 1)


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


def packed(device, lengths):
    ids, mask = batch(device, lengths)
    starts = torch.tensor([0, *lengths], dtype=torch.int32, device=device).cumsum(0).int()
    positions = (mask.cumsum(1) - 1)[mask.bool()]
    return {
        "input_ids": ids[mask.bool()][None],
        "position_ids": positions[None],
        "cu_seq_lens_q": starts,
    }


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


@pytest.mark.parametrize("block_topk", [None, 3])
def test_a_sequences_picks_depend_on_neither_padding_nor_neighbours_nor_chunks(block_topk):
    model = enable_dsa(build("deepseek_v32", index_topk=24), block_topk=block_topk, k_block_size=32)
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
    assert torch.equal(exact[0], alone) == (block_topk is None)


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


@pytest.mark.parametrize("size", [32, 64, 128])
def test_the_rotation_is_sylvesters_hadamard_matrix(device, size):
    expected = torch.ones(1, 1)
    while len(expected) < size:
        expected = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), expected)
    torch.testing.assert_close(hadamard(torch.eye(size, device=device)).cpu(), expected / size**0.5)


@pytest.mark.cuda
def test_a_rotation_that_was_only_captured_does_not_spoil_the_next(device, monkeypatch):
    x = torch.eye(64, device=device)
    expected = hadamard(x)
    monkeypatch.setattr(_dsa_hadamard, "_KEPT", {})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = hadamard(x)
    assert torch.equal(hadamard(x), expected)
    graph.replay()
    assert torch.equal(captured, expected)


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


@pytest.mark.usefixtures("fresh_compiler")
def test_compile_prefill_and_decoding_whole(device):
    (ours, stock), inputs = pair(device=device, num_hidden_layers=1), batch(device, (40, 33))
    ours.forward = torch.compile(ours.forward, backend="aot_eager", fullgraph=True)
    assert_matches(lambda model: logits(model, *inputs, [38, 1, 1], static=True), ours, stock)


@pytest.mark.cuda
def test_a_layer_never_waits_for_the_gpu(device):
    model, (ids, mask) = enable_dsa(build("deepseek_v32", device)), batch(device, LENGTHS)
    model(ids, attention_mask=mask)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = model(ids, attention_mask=mask).logits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()


def subclassed():
    model = build("deepseek_v32")
    layer = model.model.layers[1].self_attn
    layer.__class__ = type("Mine", (type(layer),), {})
    return model


dsa = functools.partial(build, "deepseek_v32")
REFUSALS = {
    "needs a DeepseekV32 or GlmMoeDsa model, got LlamaForCausalLM": (lambda: build("llama"), {}),
    "index_n_heads must be from 1 to 64, got 65": (lambda: dsa(index_n_heads=65), {}),
    "index_head_dim must be 32, 64 or 128, got 48": (lambda: dsa(index_head_dim=48), {}),
    "index_topk must be from 1 to 8192, got 9000": (lambda: dsa(index_topk=9000), {}),
    "in bfloat16, float16 or float32, got torch.float64": (lambda: dsa().double(), {}),
    "got a Mine that was subclassed or patched": (subclassed, {}),
    "block_topk must be from 2 to 256": (dsa, {"block_topk": 257}),
    "k_block_size must be 32, 64, 128 or 256, got 100": (dsa, {"k_block_size": 100}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_model_or_setting_is_refused_at_the_call_and_nothing_changes(message):
    make, settings = REFUSALS[message]
    model = make()
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=re.escape(message)):
        enable_dsa(model, **settings)
    assert [type(module) for module in model.modules()] == classes


def test_the_attentions_weights_and_dropout_are_refused():
    model, (ids, _) = enable_dsa(dsa(attention_dropout=0.1)), batch(lengths=(20,))
    with pytest.raises(ValueError, match="output_attentions must be False after enable_dsa"):
        model(ids, output_attentions=True)
    with pytest.raises(ValueError, match=r"dropout must be 0 after enable_dsa, got 0\.1"):
        model.train()(ids)


@pytest.mark.cuda
def test_a_gpu_refuses_fp32_and_other_widths(device):
    with pytest.raises(ValueError, match="on an accelerator, kv_lora_rank must be 512, got 24"):
        enable_dsa(dsa().to(device))
    with pytest.raises(ValueError, match=r"autocast in torch\.bfloat16 or .*, got torch\.float32"):
        enable_dsa(dsa(device).float())(batch(device)[0])
