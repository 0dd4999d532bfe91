"""`enable_xattention` against the stock code."""

import copy
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModel

from cann_ops_tilelang.integrations.transformers import enable_xattention
from tests.integrations.models import (
    Watch,
    assert_generates_alike,
    assert_matches,
    batch,
    build,
    logits,
)
from tests.integrations.xattention.inputs import pair, sparse_lengths

FAMILIES = ["llama", "qwen2", "qwen3", "mistral", "phi3", "gemma2", "gpt_oss", "deepseek_v3"]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_on_a_left_padded_batch(device, family):
    models, inputs = pair(family, device), batch(device)
    assert_matches(lambda model: logits(model, *inputs), *models)
    assert sparse_lengths(lambda: logits(models[0], *inputs))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("lengths", [(400, 333, 140), (400,)], ids=["padded", "alone"])
def test_chunked_prefill_and_decoding_match(device, family, static, lengths):
    inputs, chunks = batch(device, lengths), [131, 130, 133, 1, 4, 1]
    assert_matches(lambda model: logits(model, *inputs, chunks, static), *pair(family, device))


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_generation_matches(family):
    assert_generates_alike(*pair(family), *batch())


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "options",
    [{"cache_implementation": "static"}, {"num_beams": 2}, {"prefill_chunk_size": 140}],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_generate_match(family, options):
    assert_generates_alike(*pair(family), *batch(), **options)


def test_padding_on_the_right_or_between_turns(device):
    ids, mask = batch(device, (400, 400, 400, 400))
    mask[0, 250:] = mask[1, 100:170] = mask[1, :5] = mask[2, 190:230] = mask[3] = 0
    assert_matches(lambda model: logits(model, ids, mask, [200, 200]), *pair("llama", device))


def test_only_the_prefill_of_full_layers_is_sparse_and_without_its_padding():
    model, inputs = enable_xattention(build("gemma2")), batch(lengths=(400, 400, 300))
    assert sparse_lengths(lambda: logits(model, *inputs, [200, 194, 1, 5])) == [
        *((2, 200, 200), (1, 100, 100)),
        *((2, 194, 394), (1, 194, 294)),
    ]


def test_a_padded_sequence_gets_the_approximation_that_it_would_alone():
    stock, (ids, mask) = build("llama"), batch(lengths=(700, 555))
    model = enable_xattention(copy.deepcopy(stock), threshold=0.5, block_size=64, stride=4)
    alone = ids[1:, -555:], mask[1:, -555:]
    with Watch() as watch:
        padded = logits(model, ids, mask)[700:]
    assert not watch.saw_a_square(555)
    torch.testing.assert_close(padded, logits(model, *alone), rtol=1e-4, atol=1e-4)
    assert (padded - logits(stock, *alone)).abs().max() > 0.1


def test_no_other_model_changes_though_it_shares_the_config():
    first, inputs = build("llama"), batch(lengths=(600,))
    second, third = (type(first)(first.config).eval() for _ in range(2))
    before, state = logits(second, *inputs), copy.deepcopy(first.state_dict())
    saved_config = first.config.to_dict()
    assert enable_xattention(first, threshold=0.3) is first
    sparse = logits(first, *inputs)
    enable_xattention(third, threshold=[1, 0.5, 0.5, 1], block_size=64)

    assert second.config._attn_implementation == "sdpa"
    assert torch.equal(logits(second, *inputs), before)
    assert torch.equal(logits(first, *inputs), sparse)
    assert torch.equal(logits(copy.deepcopy(first), *inputs), sparse)
    torch.testing.assert_close(first.state_dict(), state, rtol=0, atol=0)
    assert first.config.to_dict() == saved_config


def test_a_second_call_changes_the_settings_and_transformers_undoes_both():
    stock, inputs = build("gpt_oss"), batch(lengths=(600,))
    model = enable_xattention(copy.deepcopy(stock), threshold=0.1)
    enable_xattention(model, threshold=torch.ones(4))
    assert_matches(lambda model: logits(model, *inputs, [599, 1]), model, stock)
    model.set_attn_implementation("eager")
    assert torch.equal(logits(model, *inputs), logits(stock, *inputs))


@pytest.mark.parametrize(
    "threshold", [[[1.0], [0.1]], [[1.0] * 4, [0.1, 0.2, 0.3, 0.4]]], ids=["layers", "heads"]
)
@pytest.mark.parametrize("kind", [list, np.array, torch.DoubleTensor], ids=lambda x: x.__name__)
def test_each_layer_may_have_its_own_thresholds(threshold, kind):
    with Watch() as watch:
        logits(enable_xattention(build("llama"), threshold=kind(threshold)), *batch(lengths=(200,)))
    given = [call[5:7] for call in watch.calls["xattention_prefill"]]
    assert [[one] if each is None else each.tolist() for one, each in given] == threshold


def test_a_pickled_model_works_in_a_new_process(tmp_path):
    model, (ids, _) = enable_xattention(build("llama"), threshold=0.3), batch(lengths=(600,))
    torch.save((model, ids, model(ids).logits), tmp_path / "saved.pt")
    script = """
import torch
model, ids, expected = torch.load("saved.pt", weights_only=False)
torch.testing.assert_close(model(ids).logits, expected)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_of_a_multimodal_model_only_the_text_decoder_changes():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = AutoConfig.for_model(
        "llava", text_config=build("llama").config, vision_config=vision, image_token_index=1
    )
    stock, (ids, mask) = AutoModel.from_config(config).eval(), batch(lengths=(200, 150))
    model = enable_xattention(copy.deepcopy(stock), threshold=1)
    ids[:, 100:104], pixels = 1, torch.randn(2, 3, 28, 28)

    def run(model):
        return model(ids, pixels, mask).last_hidden_state[mask.bool()]

    assert_matches(run, model, stock)
    assert sparse_lengths(lambda: run(model)) == [(1, 200, 200), (1, 150, 150)] * 2


@pytest.fixture
def flash(monkeypatch):
    """Like FlashAttention, it reads its own name from the config."""

    def attention(module, *arguments, **keywords):
        assert module.config._attn_implementation == "flash_stand_in"
        return AttentionInterface()["sdpa"](module, *arguments, **keywords)

    for table, function in (
        (AttentionInterface, attention),
        (AttentionMaskInterface, AttentionMaskInterface()["sdpa"]),
    ):
        monkeypatch.setitem(table._global_mapping, "flash_stand_in", function)
    stock = build("llama")
    stock.config._attn_implementation = "flash_stand_in"
    return enable_xattention(copy.deepcopy(stock), threshold=1), stock


def test_flash_attention_still_decodes_and_finds_packed_sequences_with_a_cache_too(flash):
    assert_generates_alike(*flash, *batch())
    (ours, stock), (ids, _) = flash, batch(lengths=(300,))
    together = ours(ids, position_ids=torch.arange(300)[None] % 100).logits
    torch.testing.assert_close(
        together.view(3, 100, -1), stock(ids.view(3, 100)).logits, rtol=1e-4, atol=1e-4
    )


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_flex_attention_keeps_the_sliding_windows(device, family):
    ours = enable_xattention(build(family, device, "flex_attention"), threshold=1)
    assert_matches(lambda model: logits(model, *batch(device)), ours, build(family, device))


def test_autocast(device):
    stock, inputs = build("gpt_oss", device).float(), batch(device)
    model, exact = enable_xattention(copy.deepcopy(stock), threshold=1), logits(stock, *inputs)
    with torch.autocast(device, torch.bfloat16):
        ours, theirs = (logits(each, *inputs) - exact for each in (model, stock))
    assert ours.norm() <= 1.5 * theirs.norm()


def test_the_example_measures_each_layer(tmp_path):
    example = runpy.run_path(Path(__file__).parents[3] / "examples/smollm2_xattention.py")
    (ours, stock), (ids, _) = pair("llama"), batch(lengths=(600,))
    with example["Layers"](tmp_path, threshold=1) as layers:
        perplexity = example["perplexity"](ours, ids[0])
    assert perplexity == pytest.approx(stock(ids, labels=ids).loss.exp().item(), rel=1e-4)
    assert layers.densities == [1, 1]
    assert torch.load(tmp_path / "layer_01.pt")["Q"].shape == (1, 4, 600, 32)


def test_a_model_of_sliding_windows_stays_exact_and_says_so():
    with pytest.warns(UserWarning, match="every layer of this MistralForCausalLM has a sliding"):
        ours, stock = pair("mistral", sliding_window=50)
    assert torch.equal(logits(ours, *batch()), logits(stock, *batch()))
