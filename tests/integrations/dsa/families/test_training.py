"""`train_indexer` in each family."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from cann_ops_tilelang.integrations.transformers import enable_dsa
from tests.integrations.dsa.families.inputs import DOTS, families, on_a_gpu_and, stock_model
from tests.integrations.dsa.training.checks import LAYOUTS, assert_trains_as_the_oracle
from tests.integrations.dsa.training.inputs import (
    assert_close,
    both_stages,
    loss_and_gradients,
    of_indexers,
    packed,
)
from tests.levels import up_to_level


def models(family, stage, device="cpu"):
    """Most queries see more keys than they pick."""
    topk = 64 if device == "cuda" else 8
    stock = stock_model(family, device, "eager", index_topk=topk).train()
    return enable_dsa(copy.deepcopy(stock), train_indexer=stage), stock


@on_a_gpu_and("hy_v4", "mistral_large4", "glm5_next")
@both_stages
@pytest.mark.parametrize("layout", up_to_level(["positions"], [], sorted(LAYOUTS)[:2]))
@pytest.mark.usefixtures("tiny_chunks")
def test_the_gradients_are_those_of_the_stock_weights_and_scores(device, family, stage, layout):
    assert_trains_as_the_oracle(*models(family, stage, device), stage, layout, device)


@families("glm5_next")
@both_stages
def test_a_few_steps_lower_the_kl(family, stage):
    model, inputs, losses = models(family, stage)[0], packed((40,)), []
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".indexer." in name)
    optimizer = torch.optim.Adam(of_indexers(dict(model.named_parameters())).values(), 0.005)
    for _ in range(5):
        loss = model(**inputs).indexer_loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0]


@families("mistral_large4")
@both_stages
def test_checkpointing_changes_nothing(family, stage):
    model, inputs = models(family, stage)[0], packed((19, 11))
    _, expected = loss_and_gradients(model, inputs)
    model.activation_checkpointing_enable({"use_reentrant": False})
    assert_close(loss_and_gradients(model, inputs)[1], expected, 1e-5)


def test_a_model_with_towers_trains_on_an_image_as_its_decoder_does():
    text = stock_model(DOTS, index_topk=8)
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    tower |= {"num_hidden_layers": 1, "adapter_out_dim": 64}
    config = AutoConfig.for_model(
        "dots3_note",
        text_config=text.config,
        vision_config=tower | {"adapter_in_dim": 16, "patch_size": 2, "mlp_layer_types": ["dense"]},
        audio_config=tower | {"adapter_input_size": 16, "downsample_hidden_size": 4},
        image_token_id=1,
    )
    model = enable_dsa(AutoModelForImageTextToText.from_config(config), train_indexer="sparse")
    inputs, given = packed((30,)), {}
    inputs["input_ids"][0, 3:7] = 1
    image = {"pixel_values": torch.randn(16, 12), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    decoder = model.train().get_decoder()
    with decoder.register_forward_pre_hook(lambda *x: given.update(x[2]), with_kwargs=True):
        output = model(**inputs, **image)
    assert output.indexer_loss == decoder(inputs_embeds=given["inputs_embeds"]).indexer_loss > 0
