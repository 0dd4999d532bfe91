"""What `enable_dsa` refuses of DeepSeek-V4."""

from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

from cann_ops_tilelang.integrations.transformers import enable_dsa
from tests.integrations.dsa.deepseek_v4.inputs import CSA, HCA, SLIDING, stock_model
from tests.integrations.models import batch


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"compress_rates": {CSA: 4, HCA: 256}}, {}, "compress_rates"),
        ({"sliding_window": 8193}, {}, "sliding_window"),
        ({"index_head_dim": 48}, {}, "index_head_dim"),
        ({}, {"candidate_topk": 127}, "candidate_topk"),
        ({"layer_types": [HCA]}, {"train_indexer": "sparse"}, "a model with an indexer"),
        ({}, {"context_parallel": mock.Mock(DeviceMesh, ndim=1)}, "keys are compressed"),
    ],
)
def test_a_refused_model_stays_as_it_was(changes, options, message):
    model = stock_model(**changes)
    classes = list(map(type, model.modules()))
    with pytest.raises(ValueError, match=message):
        enable_dsa(model, **options)
    assert list(map(type, model.modules())) == classes


def test_a_call_that_needs_a_dense_mask_or_the_weights_is_refused():
    model, (ids, _) = stock_model(layer_types=[SLIDING]), batch(lengths=(8,))
    enable_dsa(model.model.layers)
    with pytest.raises(ValueError, match="call it on the whole model"):
        model(ids)
    enable_dsa(model)
    with pytest.raises(ValueError, match=r"attention_mask must be \[batch, tokens\]"):
        model(ids, torch.zeros(1, 1, 8, 8))
    with pytest.raises(ValueError, match="output_attentions"):
        model(ids, output_attentions=True)
    with pytest.raises(ValueError, match="is_causal"):
        model(ids, is_causal=False)
    with pytest.raises(ValueError, match="exactly one of input_ids"):
        model()
