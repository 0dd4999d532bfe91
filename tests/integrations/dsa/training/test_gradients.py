"""`train_indexer`: the loss and the gradients of one forward call."""

import copy
import pickle

import peft
import pytest
import torch

from cann_ops_tilelang.integrations.transformers import enable_dsa
from tests.integrations.dsa.inputs import both_families, lora
from tests.integrations.dsa.training import oracle
from tests.integrations.dsa.training.checks import LAYOUTS, assert_trains_as_the_oracle
from tests.integrations.dsa.training.inputs import (
    assert_close,
    both_stages,
    gradients_of,
    learner,
    loss_and_gradients,
    of_indexers,
    packed,
    padded,
    stock_model,
)
from tests.integrations.models import Watch, logits


@both_families
@both_stages
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.usefixtures("tiny_chunks")
def test_they_are_those_of_the_stock_codes_weights_and_scores(device, family, stage, layout):
    ours, stock = learner(family, stage, device), stock_model(family, device)
    assert_trains_as_the_oracle(ours, stock, stage, layout, device)


@both_families
@both_stages
@pytest.mark.parametrize("reentrant", [False, True], ids=["graph", "reentrant"])
@pytest.mark.usefixtures("tiny_chunks")
def test_checkpointing_changes_nothing(device, family, stage, reentrant):
    """Not with two calls before their backward passes either, nor with a weight on the loss."""
    model, batches = (
        learner(family, stage, device),
        [packed((50, 20), device), padded((9,), device)],
    )

    def run():
        first, second = (model(**inputs) for inputs in batches)
        (first.loss + 2 * first.indexer_loss).backward()
        (0.5 * second.loss).backward()
        return gradients_of(model)

    expected = run()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(run(), expected, 2e-2 if device == "cuda" else 1e-5)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_each_loss_reaches_only_its_own_weights_and_may_be_taken_again(reentrant):
    model, inputs = learner("glm_moe_dsa", "sparse"), padded((20, 11))
    _, both = loss_and_gradients(model, inputs)
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    output = model(**inputs)
    labels = inputs["labels"].roll(-1, 1).flatten()
    entropy = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), labels)
    for loss in (output.indexer_loss, entropy, output.indexer_loss):
        loss.backward(retain_graph=True)
        found = {name: x for name, x in gradients_of(model).items() if x.any()}
        assert_close(found, of_indexers(both, loss is not entropy))


@both_families
def test_the_other_gradients_are_those_of_a_run_without_the_loss(family):
    model, inputs = learner(family, "sparse"), packed((30, 11))
    _, with_loss = loss_and_gradients(model, inputs)
    _, without = loss_and_gradients(enable_dsa(model), inputs)
    torch.testing.assert_close(of_indexers(with_loss, False), without, rtol=0, atol=0)


@both_families
@both_stages
def test_a_frozen_model_builds_no_graph_but_the_indexers(family, stage):
    model, inputs = learner(family, stage), packed((30, 11))
    _, expected = loss_and_gradients(model, inputs)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".indexer." in name)
    assert not model(**inputs).logits.requires_grad
    assert_close(loss_and_gradients(model, inputs)[1], of_indexers(expected))


@pytest.mark.parametrize("reentrant", [False, True], ids=["graph", "reentrant"])
def test_the_indexers_loss_alone_takes_no_gradient_through_a_frozen_attention(reentrant):
    model, inputs = learner("glm_moe_dsa", "sparse"), packed((30, 11))
    _, expected = loss_and_gradients(model, inputs)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".indexer." in name)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    for root, calls in (("indexer_loss", 0), ("loss", 6)):
        with Watch() as watch:
            model(**inputs)[root].backward()
        assert len(watch.calls.get("_sparse_mla_backward", [])) == calls
        assert_close(gradients_of(model), of_indexers(expected))


@both_stages
@pytest.mark.usefixtures("tiny_chunks")
def test_loras_dropout_is_the_same_when_a_layer_is_recomputed(stage):
    targets = "q_b_proj", "kv_b_proj", "o_proj", "wq_b", "wk", "down_proj"
    config = lora(*targets, lora_dropout=0.3, init_lora_weights=False)
    model = peft.get_peft_model(learner("glm_moe_dsa", stage), config)

    def run():
        torch.manual_seed(0)
        return loss_and_gradients(model, packed((50, 20)))[1]

    expected = run()
    model.activation_checkpointing_enable()
    assert of_indexers(expected)
    assert_close(run(), expected)


@both_stages
@pytest.mark.parametrize("kind", ["bf16 autocast", "fp16 autocast", "fp16 model"])
def test_lower_precisions_reach_every_weight_of_the_indexers(device, stage, kind):
    """The sparse stage picks every key here, so that rounding can't change the picks."""
    exact, inputs = stock_model("glm_moe_dsa", device).float(), packed((30, 11), device)
    model = enable_dsa(copy.deepcopy(exact), train_indexer=stage)
    oracle.losses(exact, inputs["input_ids"][0].split([30, 11]))[1].backward()
    dtype = torch.bfloat16 if "bf16" in kind else torch.float16
    with torch.autocast(device, dtype, enabled="autocast" in kind):
        loss = (model.half() if "model" in kind else model)(**inputs).indexer_loss
    (41 * loss).backward()
    assert_close(gradients_of(model), gradients_of(exact), 0.25)


@both_stages
def test_a_batch_of_padding_gives_zeros(device, stage):
    model, ids = learner("glm_moe_dsa", stage, device), padded((9, 9), device)["input_ids"]
    output = model(ids, torch.zeros_like(ids))
    (output.indexer_loss + output.logits.sum()).backward()
    found = gradients_of(model)
    assert output.indexer_loss == 0
    assert all(x.isfinite().all() for x in found.values())
    assert not any(x.any() for x in of_indexers(found).values())


@pytest.mark.filterwarnings("error:kv_b_proj")
@pytest.mark.usefixtures("tiny_chunks")
def test_the_warm_up_takes_an_expansion_that_may_not_be_affine():
    model, inputs, calls = learner("deepseek_v32", "dense"), packed((50, 20)), []
    _, expected = loss_and_gradients(model, inputs)
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *_: calls.append(1))
    assert_close(loss_and_gradients(model, inputs)[1], expected)
    assert len(calls) == 1


@pytest.mark.usefixtures("tiny_chunks")
def test_a_recomputed_chunk_or_shared_layer_does_not_make_its_target_again():
    model = learner("glm_moe_dsa", "sparse")
    model.activation_checkpointing_enable()
    with Watch() as forward:
        loss = model(**packed((90,))).loss
    with Watch() as backward:
        loss.backward()
    counts = [
        [len(watch.calls[op]) for op in ("_attention_mass", "_indexer_loss")]
        for watch in (forward, backward)
    ]
    assert counts == [[6 * 3, 3], [3, 1]]  # Only the layer with an indexer to itself is left.


@both_stages
def test_outside_training_the_model_is_as_without_it(stage):
    model, inputs = learner("glm_moe_dsa", stage), padded((20, 11))
    plain, prompt = learner("glm_moe_dsa", None), (inputs["input_ids"], inputs["attention_mask"])
    options = {"attention_mask": prompt[1], "max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(prompt[0], **options), plain.generate(prompt[0], **options))
    assert "indexer_loss" not in model.eval()(**inputs)
    assert torch.equal(logits(model, *prompt), logits(plain, *prompt))


def test_the_decoder_and_a_tuple_have_the_loss_too():
    model, inputs = learner("deepseek_v32", "sparse"), padded((20, 11))
    output = model(**inputs, output_hidden_states=True)
    assert len(output.hidden_states) == 3
    loss, *_, last = model(**inputs, return_dict=False)
    assert (loss, last) == (output.loss, output.indexer_loss)
    with torch.no_grad():
        assert model.model(inputs["input_ids"], inputs["attention_mask"]).indexer_loss == last


def test_a_copy_trains_alike_and_what_is_saved_is_the_stock_model(tmp_path):
    model, inputs = learner("glm_moe_dsa", "sparse"), packed((20,))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(loss_and_gradients(other, inputs)[1], loss_and_gradients(model, inputs)[1], 0)
    for name, each in (("ours", model), ("stock", stock_model("glm_moe_dsa", index_topk=8))):
        each.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "ours" / file.name).read_bytes() == file.read_bytes()
