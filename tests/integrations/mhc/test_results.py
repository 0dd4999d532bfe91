"""`enable_mhc` against the stock models."""

import copy
import io

import pytest
import torch

from cann_ops_tilelang.integrations.transformers import enable_mhc
from tests.integrations.mhc.inputs import FAMILIES, LENGTHS, gradients, pair
from tests.integrations.models import Watch, assert_generates_alike, assert_matches, batch, logits

each_family = pytest.mark.parametrize("family", FAMILIES)


@each_family
def test_logits(device, family):
    inputs = batch(device, LENGTHS)
    assert_matches(lambda model: logits(model, *inputs), *pair(family, device))


@each_family
def test_gradients(device, family):
    def run(model):
        found = gradients(model, *batch(device, LENGTHS))
        assert sum("_hc." in name for name in found) == 12
        if device == "cpu":
            return found
        # In BF16, the error of a parameter with three numbers is a matter of luck.
        kinds = "fn", "base", "layernorm.weight", "proj.weight"
        parts = [[x.flatten() for name, x in found.items() if name.endswith(k)] for k in kinds]
        return [torch.cat(part) for part in parts]

    assert_matches(run, *pair(family, device))


@each_family
def test_generate(family):
    assert_generates_alike(*pair(family), *batch(lengths=LENGTHS))


@each_family
def test_a_layer_makes_three_calls(family):
    ours, _ = pair(family)
    with Watch() as watch:
        logits(ours, *batch(lengths=LENGTHS))
    counts = {name.removesuffix("_forward"): len(calls) for name, calls in watch.calls.items()}
    assert counts == {"mhc_pre": 2 + (family != "glm5_next"), "mhc_post_pre": 2, "mhc_post": 2}


@pytest.mark.parametrize(
    "changes",
    [{"hc_mult": 1}, {"hc_mult": 3}, {"hc_sinkhorn_iters": 0}, {"hc_sinkhorn_iters": 2}],
    ids=str,
)
def test_the_configs_settings(changes):
    assert_matches(lambda model: logits(model, *batch(lengths=LENGTHS)), *pair(**changes))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["deepseek_v4", "hy_v4"])
def test_checkpointing_runs_each_layer_again(family, reentrant):
    ours, stock = (model.train() for model in pair(family))
    ours.activation_checkpointing_enable({"use_reentrant": reentrant})
    calls = []
    ours.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
    assert_matches(lambda model: gradients(model, *batch(lengths=LENGTHS)), ours, stock)
    assert len(calls) == 2


def test_hidden_states_are_the_streams():
    ids, _ = batch(lengths=(9,))
    assert_matches(lambda model: model(ids, output_hidden_states=True).hidden_states, *pair())


@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next"])
def test_autocast_is_as_near_to_fp32_as_the_stock_code(device, family):
    ours, stock = (model.float() for model in pair(family, device))
    inputs = batch(device, LENGTHS)
    exact = logits(stock, *inputs)
    with torch.autocast(device, torch.bfloat16):
        mine, theirs = (logits(model, *inputs) - exact for model in (ours, stock))
    assert mine.norm() <= 1.5 * theirs.norm()


@each_family
def test_the_model_keeps_its_state_and_the_names_of_its_classes(family):
    ours, stock = pair(family)
    assert enable_mhc(ours) is ours
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    names = [[type(module).__name__ for module in model.modules()] for model in (ours, stock)]
    assert names[0] == names[1]
    with Watch() as watch:
        logits(stock, *batch(lengths=(9,)))
    assert not watch.calls


def test_a_copy_and_a_pickle_keep_the_change():
    ours, _ = pair()
    torch.save(ours, file := io.BytesIO())
    for other in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert list(map(type, other.modules())) == list(map(type, ours.modules()))


@pytest.mark.compiled
@pytest.mark.usefixtures("fresh_compiler")
def test_a_layer_compiles_whole(device):
    ours, stock = pair("hy_v4", device, num_hidden_layers=1, indexer_types=["full"])
    ours.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_matches(lambda model: logits(model, *batch(device, LENGTHS)), ours, stock)
