"""`train_indexer` in `Trainer`, in one process."""

import peft
import pytest
import torch

from cann_ops_tilelang.integrations.transformers import enable_dsa
from tests.integrations.dsa.inputs import both_families, lora
from tests.integrations.dsa.training.inputs import (
    assert_close,
    both_stages,
    documents,
    learner,
    loss_and_gradients,
    of_indexers,
    packed,
    stock_model,
)
from tests.integrations.dsa.training.trainer import train

LENGTHS = 40, 2, 21, 9


@both_families
def test_the_kl_falls_in_both_stages(device, family):
    """The second has new documents, and the rest of the model learns slowly beside it."""
    model, data = (
        learner(family, "dense", device, initializer_range=0.15),
        documents(90, 30, 90, 30),
    )
    options = {"device": device, "bf16": device == "cuda"}
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".indexer." in name)
    warm_up = train(model, data[:2], 2, 8, learning_rate=1e-2, **options).indexer_losses
    assert warm_up[-1] < 0.7 * warm_up[0]

    enable_dsa(model, train_indexer="sparse").requires_grad_()
    groups = [
        {"params": list(of_indexers(dict(model.named_parameters()), wanted).values()), "lr": rate}
        for wanted, rate in ((True, 3e-3), (False, 1e-5))
    ]
    sparse = train(model, data[2:], 2, 8, optimizer=torch.optim.Adam(groups), **options)
    assert sparse.indexer_losses[-1] < 0.9 * sparse.indexer_losses[0]
    assert sparse.gradients[0].keys() == dict(model.named_parameters()).keys()


@both_stages
@pytest.mark.parametrize("reentrant", [False, True], ids=["graph", "reentrant"])
def test_accumulated_and_checkpointed_gradients_are_one_batchs(stage, reentrant):
    whole = packed(LENGTHS) | {"num_items_in_batch": sum(LENGTHS) - len(LENGTHS)}
    _, expected = loss_and_gradients(learner("glm_moe_dsa", stage), whole)
    (got,) = train(
        learner("glm_moe_dsa", stage),
        documents(*LENGTHS),
        2,
        gradient_accumulation_steps=2,
        activation_checkpointing=True,
        activation_checkpointing_kwargs={"use_reentrant": reentrant},
    ).gradients
    assert_close(got, expected)


@both_families
@both_stages
def test_the_other_weights_move_as_without_the_loss(family, stage):
    """The warm-up attends as a model that picks every key."""
    plain = learner(family, None) if stage == "sparse" else enable_dsa(stock_model(family))
    got, expected = (
        train(model, documents(*LENGTHS), 4).gradients[0]
        for model in (learner(family, stage), plain)
    )
    assert_close(of_indexers(got, False), expected)


@both_stages
@pytest.mark.parametrize("first", ["enable_dsa", "peft"])
def test_lora_trains_beside_whole_indexers(stage, first):
    config = lora("q_b_proj", "kv_b_proj", "o_proj", modules_to_save=["indexer"])
    model = learner("glm_moe_dsa", stage if first == "enable_dsa" else None)
    model = peft.get_peft_model(model, config)
    if first == "peft":
        enable_dsa(model, train_indexer=stage)
    (got,) = train(model, documents(*LENGTHS), 4, activation_checkpointing=True).gradients

    # The adapters start at zero.
    (expected,) = train(learner("glm_moe_dsa", stage), documents(*LENGTHS), 4).gradients
    renamed = {
        name.removeprefix("base_model.model.").replace("modules_to_save.default.", ""): x
        for name, x in of_indexers(got).items()
    }
    assert_close(renamed, of_indexers(expected))
    assert all(x.any() for name, x in got.items() if "lora_B" in name)


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@both_stages
@pytest.mark.usefixtures("deterministic")
def test_a_deterministic_run_repeats(device, stage):
    data = documents(1500, 300) if device == "cuda" else documents(30, 9)
    first, second = (
        train(learner("glm_moe_dsa", stage, device), data, 2, 2, device=device) for _ in range(2)
    )
    assert first.indexer_losses == second.indexer_losses
    torch.testing.assert_close(first.gradients, second.gradients, rtol=0, atol=0)
