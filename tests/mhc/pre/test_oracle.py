"""The oracle against transformers' models, and its check against mistakes that others have made."""

import importlib
from types import SimpleNamespace

import pytest
import torch

from tests.mhc.pre import oracle
from tests.mhc.pre.checks import run
from tests.mhc.pre.inputs import FP32, make

CONFIG = SimpleNamespace(
    hc_mult=4, hc_sinkhorn_iters=3, hc_eps=0.01, rms_norm_eps=0.1, hidden_size=24, hc_magnitude=1.5
)


@pytest.mark.parametrize(
    ("model", "name", "gates", "settings"),
    [
        ("deepseek_v4", "DeepseekV4HyperConnection", 3, {}),
        ("deepseek_v4", "DeepseekV4HyperHead", 1, {}),
        ("glm5_next", "Glm5NextTextHyperConnection", 3, {}),
        ("hy_v4", "HYV4HyperConnection", 2, {"post_scale": 1.5, "post_eps": 0.01}),
    ],
)
def test_the_formula_is_that_of_the_models(model, name, gates, settings):
    pytest.importorskip("transformers")
    source = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    tensors, _ = make([2, 3], 4, 24, gates=gates, norm=False, dtype=FP32)
    module, prefix = getattr(source, name)(CONFIG), "hc_" * (gates == 1)
    names = {"fn": "weight", "base": "bias", "scale": "scale"}
    module.load_state_dict({prefix + theirs: tensors[ours] for theirs, ours in names.items()})
    x, post, comb, _ = oracle.formula(**tensors, iterations=3, eps=0.01, rms_eps=0.1, **settings)
    expected = (x, (post, x), (post, comb, x))[gates - 1]
    torch.testing.assert_close(module(tensors["residual"]), expected)


def test_the_inputs_do_not_converge_in_twenty_rounds():
    _, _, comb, _ = oracle.formula(**make([37], 4, 72, dtype=FP32)[0])
    assert (comb.sum(-1) - 1).abs().max() > 0.02


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("new_comb", lambda got, _: got.mT),
        ("new_x", lambda got, _: got * 1.02),
        ("grad_residual", lambda got, _: got.index_fill(0, torch.tensor(36), 0)),
        ("grad_weight", lambda _, converged: converged),
        ("grad_bias", lambda _, converged: converged),
    ],
)
def test_the_check_notices_a_mistake(name, spoil):
    tensors, grads = make([37], 4, 72)
    got, converged = run(tensors, grads), run(tensors, grads, iterations=256)
    with pytest.raises(AssertionError, match=f"^{name} is off"):
        oracle.check(got | {name: spoil(got[name], converged[name])}, tensors, grads)
