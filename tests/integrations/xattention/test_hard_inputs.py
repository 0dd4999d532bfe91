"""Models and inputs beyond the plain ones: sparse where they can be, and otherwise exact."""

import copy
import warnings

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModel,
    ContinuousBatchingConfig,
    DataCollatorWithFlattening,
    DynamicCache,
    GenerationConfig,
)

from cann_ops_tilelang.integrations.transformers import enable_xattention
from tests.integrations.models import assert_generates_alike, assert_matches, batch, build, logits
from tests.integrations.xattention.inputs import pair, sparse_lengths

pytestmark = pytest.mark.filterwarnings("error:.*enable_xattention")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def said(run):
    """Its warnings, even those that Python would not repeat."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        run()
    return [str(each.message) for each in caught if "enable_xattention" in str(each.message)]


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"head_dim": 80}), ("llama", {"head_dim": 8}), ("deepseek_v3", {"v_head_dim": 200})],
    ids=str,
)
def test_any_head_size_up_to_256_is_sparse(device, family, changes):
    models, inputs = pair(family, device, **changes), batch(device)
    assert_matches(lambda model: logits(model, *inputs, [299, 1]), *models)
    assert sparse_lengths(lambda: logits(models[0], *inputs))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_packed_documents_are_sparse_one_by_one(device, family):
    (ours, stock), (ids, _) = pair(family, device), batch(device, (300, 300))
    positions = torch.tensor([[*range(170), 0, *range(129)], [*range(300)]], device=device)

    def run(model):
        return model(ids, position_ids=positions, use_cache=False).logits.float()

    assert_matches(run, ours, stock)
    assert [q for _, q, _ in sparse_lengths(lambda: run(ours))][:4] == [170, 1, 129, 300]


@pytest.mark.parametrize("offsets", [False, True], ids=["positions", "cu_seq_lens"])
def test_a_packed_document_gets_the_approximation_that_it_would_alone(offsets):
    model = enable_xattention(build("llama"), threshold=0.5, block_size=64, stride=4)
    documents = batch(lengths=(700,))[0][0].split([145, 555])
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=offsets)
    inputs = collate([{"input_ids": each.tolist()} for each in documents])
    alone = torch.cat([model(each[None]).logits for each in documents], 1)
    together = model(**inputs, use_cache=offsets).logits
    torch.testing.assert_close(together, alone, rtol=1e-4, atol=1e-4)


def gemma3(device):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    kinds = ["sliding_attention", "full_attention"]
    text = build("gemma3_text", layer_types=kinds, sliding_window=50).config
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, image_token_index=1, mm_tokens_per_image=4
    )
    stock = AutoModel.from_config(config).eval()
    stock.to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    return enable_xattention(copy.deepcopy(stock), threshold=1), stock


def test_gemma3_is_sparse_without_an_image_and_exact_with_one(device):
    (ours, stock), (ids, mask) = gemma3(device), batch(device, (200, 150))

    def run(model, **images):
        inputs = {"attention_mask": mask, "token_type_ids": (ids == 1).long()}
        return model(ids, **inputs, **images).last_hidden_state[mask.bool()].float()

    assert_matches(run, ours, stock)
    assert sparse_lengths(lambda: run(ours)) == [(1, 200, 200), (1, 150, 150)]

    ids[:, 100:104], pixels = 1, torch.randn(2, 3, 28, 28, device=device)
    expected, got = run(stock, pixel_values=pixels), []
    (message,) = said(lambda: got.extend(run(ours, pixel_values=pixels) for _ in range(2)))
    assert "as for an image, so there the model keeps its exact attention" in message
    assert torch.equal(got[0], expected)


@pytest.mark.parametrize(
    "inputs",
    [{"attention_mask": torch.ones(1, 1, 200, 200, dtype=torch.bool)}, {"is_causal": False}],
    ids=["4D", "bidirectional"],
)
def test_another_mask_keeps_the_exact_attention_and_that_is_said_once(inputs):
    (ours, stock), (ids, _), got = pair("llama"), batch(lengths=(200,)), []
    assert len(said(lambda: got.extend(ours(ids, **inputs).logits for _ in range(2)))) == 1
    assert torch.equal(got[0], stock(ids, **inputs).logits)


UNSUITED = {
    "heads of 512": lambda device: build(
        "gemma4_text",
        device,
        layer_types=["sliding_attention", "full_attention"],
        hidden_size_per_layer_input=0,
    ),
    "position_bias": lambda device: build(
        "inkling_text", device, layer_types=["hybrid"] * 2, mlp_layer_types=["dense"] * 2
    ),
}


@pytest.mark.parametrize("cause", UNSUITED)
def test_layers_that_cannot_be_sparse_stay_exact_and_the_call_says_so(cause):
    stock, (ids, mask) = UNSUITED[cause]("cpu"), batch()
    ours = copy.deepcopy(stock)
    (message,) = said(lambda: enable_xattention(ours))
    assert f"can't make attention sparse with {cause}, so layers [" in message
    assert torch.equal(ours(ids, mask).logits, stock(ids, mask).logits)


def test_the_other_layers_of_such_a_model_are_sparse(device):
    stock, inputs = build("llama", device), batch(device)
    config = copy.deepcopy(stock.config)
    config.head_dim = 512
    layer = stock.model.layers[1]
    layer.self_attn = type(layer.self_attn)(config, 1).to(device, stock.dtype)
    layer.self_attn.config = stock.config
    layer.self_attn.register_forward_pre_hook(widen_angles, with_kwargs=True)
    ours = copy.deepcopy(stock)
    (message,) = said(lambda: enable_xattention(ours, threshold=1))
    assert "layers [1] of this" in message
    assert_matches(lambda model: logits(model, *inputs, [200, 99, 1]), ours, stock)
    assert len(sparse_lengths(lambda: logits(ours, *batch(device, (300,))))) == 1


def widen_angles(module, args, kwargs):
    angles = kwargs["position_embeddings"]
    wide = [each.repeat_interleave(512 // each.shape[2], 2) for each in angles]
    return args, kwargs | {"position_embeddings": wide}


def hide_30_keys(module, args, kwargs):
    length = kwargs["hidden_states"].shape[1]
    mask = torch.ones(1, 1, length, 100 + length, dtype=torch.bool).tril(100)
    mask[..., :30] = False
    return args, kwargs | {"attention_mask": mask.to(kwargs["hidden_states"].device)}


@pytest.mark.parametrize("pruned", [0, 1])
@pytest.mark.parametrize("length", [1, 5, 200])
def test_a_cache_whose_layers_hold_100_and_70_keys(device, pruned, length):
    (ours, stock), (ids, _) = pair("llama", device), batch(device, (100 + length,))
    positions = torch.arange(100, 100 + length, device=device)[None]

    def run(model):
        cache, layer = DynamicCache(config=model.config), model.model.layers[pruned].self_attn
        model(ids[:, :100], cache=cache)
        if model is not ours:
            with layer.register_forward_pre_hook(hide_30_keys, with_kwargs=True):
                return model(ids[:, 100:], cache=cache).logits.float()
        held = cache.layers[pruned]
        held.keys, held.values = held.keys[:, :, 30:], held.values[:, :, 30:]
        return model(ids[:, 100:], position_ids=positions, cache=cache).logits.float()

    assert_matches(run, ours, stock)


def test_padding_cannot_be_placed_in_a_pruned_cache():
    (model, _), (ids, mask) = pair("llama"), batch(lengths=(300, 250))
    cache = model(ids[:, :100], mask[:, :100]).cache
    held = cache.layers[1]
    held.keys, held.values = held.keys[:, :, 30:], held.values[:, :, 30:]
    with pytest.raises(ValueError, match="different numbers of keys only in a dynamic cache with"):
        model(ids[:, 100:], mask, cache=cache)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generate_batch_is_exact_and_leaves_the_model_sparse(attention):
    (ours, stock), (ids, mask) = pair("llama", attention=attention), batch(lengths=(200, 150))
    prompts = [row[real.bool()].tolist() for row, real in zip(ids, mask, strict=True)]
    results = []

    def generate(model):
        outputs = model.generate_batch(
            prompts,
            GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1),
            continuous_batching_config=ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=256),
            progress_bar=False,
        )
        results.append([each.generated_tokens for each in outputs.values()])

    (message,) = said(lambda: generate(ours))
    assert "continuous batching" in message
    assert not said(lambda: generate(stock))
    assert results[0] == results[1]
    assert list(map(len, results[0])) == [6, 6]
    assert stock.config._attn_implementation == attention
    assert sparse_lengths(lambda: assert_generates_alike(ours, stock, ids, mask))
