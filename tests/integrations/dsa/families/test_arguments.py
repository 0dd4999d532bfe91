"""What is refused for some families only, and what a model's family makes `enable_dsa` import."""

import re
import sys

import pytest
import torch
from transformers import DynamicCache

from cann_ops_tilelang.integrations.transformers import enable_dsa
from cann_ops_tilelang.integrations.transformers._dsa import families
from tests.integrations.dsa.families.inputs import DOTS, stock_model
from tests.integrations.dsa.inputs import packed
from tests.integrations.models import build


def raises(message):
    return pytest.raises(ValueError, match=re.escape(message))


@pytest.mark.parametrize("name", families.GROUPED_QUERY)
def test_grouped_query_attention_is_refused_with_what_it_needs(name):
    modeling = pytest.importorskip(f"transformers.models.{name}.modeling_{name}")
    indexer = next(x for key, x in vars(modeling).items() if key.endswith("Indexer"))
    torch.nn.Module.__init__(module := indexer.__new__(indexer))
    with raises(f"the type {name}, which needs grouped-query attention over picked tokens"):
        enable_dsa(module)


def test_a_family_that_cannot_be_imported_breaks_no_other(monkeypatch):
    for name in families.SERVED:
        monkeypatch.setitem(sys.modules, f"{families.__name__}.{name}", None)
    monkeypatch.delitem(sys.modules, f"{families.__name__}.axk2")
    model = enable_dsa(build("axk2"))
    assert type(model.model.layers[0].self_attn).__module__ == f"{families.__name__}.axk2"
    with pytest.raises(ImportError, match="deepseek_v32"):
        enable_dsa(build("deepseek_v32"))


@pytest.mark.parametrize(
    ("family", "reason"),
    [("glm5_next", "whose index keys are pooled"), (DOTS, "sliding_attention keeps the stock")],
)
def test_context_parallel_is_refused_and_nothing_changes(mesh, family, reason):
    model = stock_model(family)
    classes = [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=f"context_parallel must be None for .*{reason}"):
        enable_dsa(model, context_parallel=mesh)
    assert [type(module) for module in model.modules()] == classes


def test_pools_have_limits():
    with raises("index_kpool must be from 2 to 128, got 256"):
        enable_dsa(stock_model("glm5_next", index_kpool=256))
    with raises("index_topk must be from 4 to 8189, got 8192"):
        enable_dsa(stock_model("glm5_next", index_topk=8192))
    with raises("candidate_topk must be from 128 to 16384"):
        enable_dsa(stock_model("glm5_next"), candidate_topk=127)


def test_a_cache_cannot_hold_the_pools_of_several_documents():
    model = enable_dsa(stock_model("glm5_next"))
    with raises("for packed documents in glm5_next, cache must be None, got a DynamicCache"):
        model(**packed("cpu", (5, 6)), cache=DynamicCache(config=model.config))


def test_shared_keys_refuse_reentrant_checkpointing():
    model, inputs = enable_dsa(stock_model("mistral_large4")).train(), packed("cpu", (9,))
    model.activation_checkpointing_enable({"use_reentrant": True})
    with raises("layers that share keys need use_reentrant=False"):
        model(**inputs).logits.sum().backward()
