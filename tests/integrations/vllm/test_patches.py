"""Each step of `_patches.py` still has its target in vLLM."""

import re

from tests.integrations.vllm.checks import on_cpu

pytestmark = on_cpu

CUDA_MODEL = "vllm.models.deepseek_v32.attention"
PORTABLE_MODEL = "vllm.model_executor.models.deepseek_v2"


def test_every_configuration_is_verified(in_engine):
    source = in_engine("source_of", "vllm.config:VllmConfig.__post_init__")
    assert "self.try_verify_and_update_config()" in source


def test_an_indexer_keeps_its_cache_where_we_replace_it(in_engine):
    cache = in_engine("source_of", f"{PORTABLE_MODEL}:DeepseekV32IndexerCache")
    assert "static_forward_context[prefix] = self" in cache
    for name in f"{CUDA_MODEL}:DeepseekV32Indexer", f"{PORTABLE_MODEL}:Indexer":
        source = in_engine("source_of", name)
        assert re.search(r"self.indexer_op = SparseAttnIndexer\(\s+self.k_cache,", source)


def test_the_cuda_model_calls_the_function_that_we_rebind_with_these_arguments(in_engine):
    source = in_engine("source_of", f"{CUDA_MODEL}:DeepseekV32Attention._sparse_indexer_and_attn")
    arguments = re.search(r" sparse_attn_indexer\((.*?)skip_k_cache_insert=", source, re.S)[1]
    _, prefix, _, q, _, _, weights, *_, picks = arguments.replace(",", " ").split()
    assert (prefix, q) == ("self.indexer.k_cache.prefix", "index_q_fp8")
    assert (weights, picks) == ("index_weights_out", "self.topk_indices_buffer")


def test_it_prepares_its_queries_with_these_arguments(in_engine):
    source = in_engine("source_of", f"{CUDA_MODEL}:DeepseekV32Attention.forward")
    arguments = re.search(r" = fused_q\((.*?)has_indexer=", source, re.S)[1].split(",")
    expected = "positions q_pe rotary_emb index_q indexer_rope_emb ql_nope _q_scale index_weights"
    expected += " indexer_softmax_scale indexer_n_head_scale"
    for argument, name in zip(arguments[:-1], expected.split(), strict=True):
        assert name in argument


def test_layers_share_their_metadata_by_the_back_end_that_we_set(in_engine):
    name = "vllm.model_executor.layers.attention:MLAAttention.get_attn_backend"
    assert "return self.attn_backend" in in_engine("source_of", name)
    source = in_engine("source_of", "vllm.v1.worker.gpu.attn_utils:init_attn_backend")
    assert "key = (attn_backend.full_cls_name()," in source


def test_the_portable_model_calls_its_indexer_with_these_arguments(in_engine):
    source = in_engine(
        "source_of", "vllm.model_executor.layers.mla:MultiHeadLatentAttentionWrapper"
    )
    assert "self.indexer(hidden_states, q_c, positions, self.indexer_rope_emb)" in source


def test_piecewise_graphs_end_at_the_stock_indexer_by_the_list_that_we_join(in_engine):
    source = in_engine("source_of", "vllm.config:CompilationConfig")
    assert '"vllm::sparse_attn_indexer"' in source
    assert "self.splitting_ops = list(self._attention_ops)" in source
