"""`enable_dsa` with adapters, quantisation and hooks on the attention's projections."""

import copy
import warnings

import peft
import pytest
import torch
from torch import nn
from transformers.integrations import finegrained_fp8

from cann_ops_tilelang.integrations.transformers import enable_dsa
from tests.integrations.dsa.inputs import (
    PROJECTIONS,
    adapted,
    lora,
)
from tests.integrations.models import Watch, assert_matches, batch, build, logits

INVOCATION = [1, 1]  # `batch` draws no such token


def in_latent_space(model, ids):
    with Watch() as watch, torch.no_grad():
        model(input_ids=ids)
    return len(watch.calls.get("_sparse_mla_forward", [])) >= 2


def logits_and_gradients(ids):
    def run(model):
        output = model(input_ids=ids, labels=ids)
        learning = [x for n, x in model.named_parameters() if x.requires_grad and "kv_b_proj" in n]
        grads = torch.autograd.grad(10 * output.loss, learning)
        return output.logits.float(), torch.cat([grad.flatten().float() for grad in grads])

    return run


TARGETS = {"target_modules": PROJECTIONS[:3]}


AFFINE_ADAPTERS = {
    "lora": lambda: lora(*PROJECTIONS),
    "lora_bias": lambda: lora("kv_b_proj", lora_bias=True),
    "dora": lambda: lora(*PROJECTIONS, use_dora=True),
    "ia3": lambda: peft.IA3Config(**TARGETS, feedforward_modules=[]),
    "loha": lambda: peft.LoHaConfig(**TARGETS),
    "lokr": lambda: peft.LoKrConfig(**TARGETS),
    "adalora": lambda: peft.AdaLoraConfig(**TARGETS, total_step=9),
}


@pytest.mark.filterwarnings("error:kv_b_proj", "ignore:`lora_bias=True`")
@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("name", AFFINE_ADAPTERS)
def test_an_affine_adapter_counts_and_learns_in_latent_space(device, name):
    models, (ids, _) = adapted(AFFINE_ADAPTERS[name](), device), batch(device, (150, 150))
    assert_matches(logits_and_gradients(ids), *models)
    assert in_latent_space(models[0], ids)


def test_loras_dropout_drops_and_is_unbiased():
    (ours, _), (ids, _) = adapted(lora("kv_b_proj", lora_dropout=0.5)), batch(lengths=(1,))
    outputs, layer = [], ours.get_base_model().model.layers[0].self_attn
    layer.register_forward_hook(lambda _, __, result: outputs.append(result[0].detach()))
    ours(input_ids=ids)
    ours.train()
    for _ in range(200):
        ours(input_ids=ids)
    # With one key, the result is linear in the mask.
    errors = torch.cat(outputs[1:]) - outputs[0]
    assert 0 < errors.mean(0).norm() < 0.2 * errors.norm(dim=2).mean()
    assert in_latent_space(ours, ids)


class Rectified(nn.Module):
    """Like LoRA, it shows the weight that it adds to."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight = base, base.weight
        self.extra = nn.Linear(*base.weight.shape[::-1], bias=False).to(base.weight)

    def forward(self, x):
        return self.base(x) + self.extra(x).relu()


def patched(module):
    module.forward = lambda x: nn.functional.linear(x.clamp(-1, 1), module.weight)
    return module


def hooked(module):
    module.register_forward_hook(lambda _, __, out: out.tanh())
    return module


@pytest.mark.filterwarnings("ignore:kv_b_proj")
@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize(
    ("change", "cause"),
    [(Rectified, "of the class Rectified"), (patched, "a patched forward"), (hooked, "a hook")],
)
def test_an_expansion_that_may_not_be_affine_gets_the_stock_call(device, change, cause):
    stock, (ids, _) = build("deepseek_v32", device), batch(device, (150, 150))
    ours, exact = enable_dsa(copy.deepcopy(stock)), copy.deepcopy(stock).float()
    for model in (ours, stock, exact):
        torch.manual_seed(1)
        for layer in model.model.layers:
            layer.self_attn.kv_b_proj = change(layer.self_attn.kv_b_proj)
    with pytest.warns(UserWarning, match=f"kv_b_proj has .*{cause}, so enable_dsa"):
        assert_matches(logits_and_gradients(ids), ours, stock, exact)
    padded = batch(device, (150, 91))
    assert_matches(lambda model: logits(model, *padded, [149, 1]), ours, stock, exact)


@pytest.mark.filterwarnings("ignore:kv_b_proj")
@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("name", PROJECTIONS)
@pytest.mark.parametrize("is_global", [False, True], ids=["own", "global"])
def test_a_calibration_hook_sees_what_it_would_in_the_stock_code(name, is_global):
    stock, (ids, _) = build("deepseek_v32", num_hidden_layers=1), batch(lengths=(150, 150))

    @torch.no_grad()
    def inputs(model):
        seen, (module,) = [], (x for n, x in model.named_modules() if n.endswith(f".{name}"))
        everywhere = nn.modules.module.register_module_forward_pre_hook
        register = everywhere if is_global else module.register_forward_pre_hook
        with register(lambda called, args: seen.extend(args if called is module else ())):
            model(ids)
        return seen

    assert_matches(inputs, enable_dsa(copy.deepcopy(stock)), stock)


@pytest.mark.filterwarnings("ignore:kv_b_proj")
@pytest.mark.usefixtures("short_chunks")
def test_each_row_may_name_its_adapter(device):
    models = adapted(lora(*PROJECTIONS), device, lora(*PROJECTIONS))
    (ids, _), names = batch(device, (150,) * 3), ["other0", "__base__", "default"]
    assert_matches(lambda model: model(input_ids=ids, adapter_names=names).logits.float(), *models)


@pytest.mark.usefixtures("short_chunks")
def test_activated_lora_acts_only_from_its_invocation(device):
    config = lora("q_b_proj", "o_proj", "wq_b", alora_invocation_tokens=INVOCATION)
    (ours, stock), (ids, _) = adapted(config, device), batch(device, (300,))
    ids[0, -3:-1] = torch.tensor(INVOCATION)

    @torch.no_grad()
    def run(model):
        return model(input_ids=ids).logits.float()

    assert_matches(run, ours, stock)
    assert in_latent_space(ours, ids)
    with ours.disable_adapter():
        without = run(ours)
    assert (run(ours) != without).any(2)[0].nonzero().flatten().tolist() == [297, 298, 299]


def test_activated_lora_on_the_expansion_is_refused_as_the_stock_code_fails():
    ours, stock = adapted(lora("kv_b_proj", alora_invocation_tokens=INVOCATION))
    ids = torch.tensor([[5, 6, *INVOCATION, 7]])
    with pytest.raises(IndexError):
        stock(input_ids=ids)
    with pytest.raises(ValueError, match="kv_b_proj must not have activated LoRA"):
        ours(input_ids=ids)


def fp8_linear(x, weight, weight_scale, block_size, bias, activation_scale, allow_deepgemm):
    """In the place of transformers' kernel, which is a download."""
    scale = x.abs().amax(-1, True) / 448 if activation_scale is None else activation_scale
    rounded = (x.float() / scale).clamp(-448, 448).to(weight.dtype).float() * scale
    return (rounded @ (weight.float() * weight_scale).T).to(x.dtype)


@pytest.mark.parametrize("largest_input", [None, 6.6, 0.4], ids=["dynamic", "static", "clipped"])
@torch.no_grad()
def test_fp8_is_no_further_from_the_unquantised_model_than_in_the_stock_code(
    device, monkeypatch, largest_input
):
    monkeypatch.setattr(finegrained_fp8, "fp8_linear", fp8_linear)
    stock, (ids, _) = build("deepseek_v32", device), batch(device, (40,))
    exact = copy.deepcopy(stock).float()(ids).logits
    for layer in stock.model.layers:
        weight = layer.self_attn.kv_b_proj.weight.float()
        scheme = "dynamic" if largest_input is None else "static"
        module = finegrained_fp8.FP8Linear(*weight.shape[::-1], activation_scheme=scheme)
        module.to(device).weight_scale_inv.fill_(weight.abs().max() / 448)
        module.weight.copy_(weight / module.weight_scale_inv)
        if largest_input is not None:
            module.activation_scale.fill_(largest_input / 448)
        layer.self_attn.kv_b_proj = module
    ours = enable_dsa(copy.deepcopy(stock))
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert (ours(ids).logits - exact).norm() <= (stock(ids).logits - exact).norm()
