"""What `enable_mhc` refuses. It then leaves the model as it was."""

import sys

import pytest

from cann_ops_tilelang.integrations.transformers import enable_mhc
from tests.integrations.mhc.inputs import stock_model
from tests.integrations.models import build


def assert_refused(model, message):
    before = list(map(type, model.modules()))
    with pytest.raises(ValueError, match=message):
        enable_mhc(model)
    assert list(map(type, model.modules())) == before


def test_something_that_is_no_module():
    with pytest.raises(TypeError, match="model must be"):
        enable_mhc("deepseek-ai/DeepSeek-V4-Flash")


def test_a_model_without_hyper_connections():
    assert_refused(build("llama"), "deepseek_v4 or .* got LlamaForCausalLM")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hc_mult": 9}, "hc_mult must be from 1 to 8, got 9"),
        ({"hc_sinkhorn_iters": 257}, "hc_sinkhorn_iters must be from 0 to 256, got 257"),
    ],
)
def test_a_setting_past_the_ops_limit(changes, message):
    assert_refused(stock_model(**changes), message)


@pytest.mark.parametrize("how", ["subclassed", "patched"])
def test_a_layer_that_is_not_the_stock_one(how):
    model = stock_model()
    layer = model.model.layers[1]
    if how == "patched":
        layer.forward = lambda hidden_states, **_: hidden_states
    else:
        layer.__class__ = type("Mine", (type(layer),), {})
    assert_refused(model, "subclassed or patched")


def test_a_family_that_transformers_lacks_breaks_no_other(monkeypatch):
    package = enable_mhc.__module__.removesuffix("enable")
    model = stock_model("hy_v4")
    for family in ("deepseek_v4", "glm5_next", "hy_v4_vl"):
        monkeypatch.setitem(sys.modules, package + family, None)
    assert type(enable_mhc(model).model.layers[0]).__module__ == package + "hy_v4"
