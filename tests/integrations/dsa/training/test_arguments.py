"""What `train_indexer` and `context_parallel` refuse."""

import re

import peft
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from transformers import DynamicCache

from cann_ops_tilelang.integrations.transformers import enable_dsa
from tests.integrations.dsa.inputs import lora
from tests.integrations.dsa.training.inputs import both_stages, learner, padded, stock_model


def raises(kind, message):
    return pytest.raises(kind, match=re.escape(message))


@pytest.mark.usefixtures("mesh")
def test_a_setting_is_refused_at_the_call_and_nothing_changes():
    model = stock_model("deepseek_v32")
    classes = [type(module) for module in model.modules()]
    with raises(ValueError, "train_indexer must be 'sparse' or 'dense', got 'warm'"):
        enable_dsa(model, train_indexer="warm")
    with raises(TypeError, "train_indexer must be str or None, got bool"):
        enable_dsa(model, train_indexer=True)
    with raises(TypeError, "context_parallel must be DeviceMesh or None, got int"):
        enable_dsa(model, context_parallel=2)
    with raises(ValueError, "dimensions of context_parallel must be 1, got 2"):
        enable_dsa(model, context_parallel=init_device_mesh("cpu", (1, 2)))
    with raises(ValueError, "need a whole model of transformers, got DeepseekV32DecoderLayer"):
        enable_dsa(model.model.layers[0], train_indexer="sparse")
    model.forward = torch.autocast("cpu")(model.forward)
    with raises(ValueError, "got a DeepseekV32ForCausalLM whose forward was replaced"):
        enable_dsa(model, train_indexer="sparse")
    assert [type(module) for module in model.modules()] == classes


CALLS = {
    "position_ids must give the positions": {"position_ids": None},
    "cu_seq_lens_q must be None": {"cu_seq_lens_q": torch.tensor([0, 8])},
    "cache must be None, got a DynamicCache": {"cache": DynamicCache()},
    "attention_mask must cover this rank's own tokens, [1, 8], got [1, 16]": {
        "attention_mask": torch.ones(1, 16)
    },
    "token_indices must cover this rank's own tokens, [1, 8], got [2, 8]": {
        "token_indices": torch.zeros(2, 8, dtype=torch.long)
    },
}


@pytest.mark.parametrize("message", CALLS)
def test_a_call_that_is_no_shard_is_refused(mesh, message):
    with raises(ValueError, f"with context_parallel, {message}"):
        learner("deepseek_v32", None, mesh=mesh)(**padded((8,)) | CALLS[message])


def test_token_indices_need_a_mesh_and_integers(mesh):
    with raises(ValueError, "token_indices must be None unless enable_dsa has a context_parallel"):
        learner("deepseek_v32", None)(**padded((8,)), token_indices=torch.arange(8))
    with raises(TypeError, "token_indices must have dtype torch.int32 or torch.int64"):
        learner("deepseek_v32", None, mesh=mesh)(**padded((8,)), token_indices=torch.ones(8))


@both_stages
def test_a_cache_and_a_share_of_the_heads_are_refused(stage):
    model = learner("deepseek_v32", stage)
    with raises(ValueError, "while train_indexer trains, cache must be None"):
        model(**padded((8,)), cache=DynamicCache())
    layer = model.model.layers[0].self_attn
    for projection in (layer.q_b_proj, layer.kv_b_proj):  # as tensor parallelism leaves them
        projection.weight.data = projection.weight.data.chunk(2)[0]
    with raises(ValueError, "train_indexer needs all 4 heads on each rank, got 2"):
        model(**padded((8,)))


def test_the_sparse_stage_refuses_an_expansion_that_may_not_be_affine():
    model = learner("deepseek_v32", "sparse")
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *_: None)
    with raises(ValueError, "needs kv_b_proj as a matrix, got one that has a hook"):
        model(**padded((8,)))


def test_indexers_that_cannot_learn_get_a_warning():
    model = peft.get_peft_model(learner("glm_moe_dsa", "sparse"), lora("o_proj"))
    with pytest.warns(UserWarning, match="no weight of an indexer requires a gradient"):
        model(**padded((8,)))
