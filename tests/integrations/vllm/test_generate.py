"""`LLM.generate` in FP32 on the CPU, where its greedy tokens are those of transformers."""

import pytest

from tests.integrations.vllm import checkpoints, oracle
from tests.integrations.vllm.checkpoints import FAMILIES
from tests.integrations.vllm.checks import (
    assert_differs,
    assert_exact,
    assert_matches,
    on_cpu,
    right_drafts,
)
from tests.integrations.vllm.inputs import CROWDED, CROWDED_OPTIONS, options, prompt, settings

pytestmark = on_cpu

BOTH_MODELS = pytest.mark.parametrize("portable", [False, True], ids=["cuda_model", "portable"])


@pytest.fixture
def generate(in_engine):
    def run(checkpoint, *batches, new_tokens=8, portable=False, **changes):
        given = options("cpu", portable=portable, **changes)
        result = in_engine(
            "generate", checkpoint.path, batches, given, new_tokens, portable=portable
        )
        assert ("nvidia" not in result["model"]) == portable
        return result

    return run


@BOTH_MODELS
@pytest.mark.parametrize("family", FAMILIES)
def test_chunks_mixed_batches_preemption_and_a_cached_prefix(generate, tmp_path, family, portable):
    checkpoint = checkpoints.save(tmp_path, family, "cpu")
    later = [prompt(70)], [prompt(64) + prompt(9, seed=4)]
    result = generate(checkpoint, CROWDED, *later, portable=portable, **CROWDED_OPTIONS)
    assert result["counters"]["vllm:num_preemptions"] > 0
    assert result["requests"][-1]["cached"] == 64
    assert_exact(checkpoint, result["requests"])


@pytest.mark.parametrize("family", FAMILIES)
def test_two_tensor_parallel_processes(generate, tmp_path, family):
    """Steps with 20 rows of prefill or more are divided by token, and the others by head."""
    checkpoint = checkpoints.save(tmp_path, family, "cpu")
    result = generate(
        checkpoint,
        CROWDED,
        tensor_parallel_size=2,
        attention_config={"sparse_mla_shard_q_min_tokens": 20},
        **CROWDED_OPTIONS,
    )
    assert result["divided_steps"] >= 2
    assert result["counters"]["vllm:num_preemptions"] > 0
    assert_exact(checkpoint, result["requests"])


@BOTH_MODELS
def test_page_means_through_drafts_shared_pages_and_reused_pages(generate, tmp_path, portable):
    """Rejected drafts fill the fourth page first. The last prompt then chooses among such pages."""
    checkpoint = checkpoints.save(tmp_path, "deepseek_v32", "cpu", num_hidden_layers=1)
    first = prompt(250)
    continued = first + _greedy(checkpoint, first, 8, oracle.approximate(block_topk=3))
    result = generate(
        checkpoint,
        [prompt(70, seed=1)],
        [first],
        [continued + prompt(10, seed=2)],
        portable=portable,
        num_gpu_blocks_override=6,
        max_model_len=320,
        speculative_config={"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1},
        **settings(block_topk=3),
    )
    counters, last = result["counters"], result["requests"][-1]
    assert (
        counters["vllm:spec_decode_num_draft_tokens"]
        > counters["vllm:spec_decode_num_accepted_tokens"]
    )
    assert last["cached"] == 256
    for request in result["requests"]:
        assert_matches(checkpoint, request, oracle.approximate(block_topk=3))
    assert_differs(checkpoint, last)


def _greedy(checkpoint, tokens, count, pick):
    new = []
    for _ in range(count):
        new.append(int(oracle.log_probabilities(checkpoint, [*tokens, *new, 0], pick)[-1].argmax()))
    return new


def test_candidate_topk_leaves_decoding_exact(generate, tmp_path):
    checkpoint = checkpoints.save(tmp_path, "deepseek_v32", "cpu")
    (request,) = generate(checkpoint, [prompt(110)], **settings(candidate_topk=18))["requests"]
    assert_matches(checkpoint, request, oracle.approximate(110, candidate_topk=18))
    assert_differs(checkpoint, request, oracle.approximate(candidate_topk=18))
    assert_differs(checkpoint, request)


@BOTH_MODELS
@pytest.mark.parametrize("family", FAMILIES)
def test_mtp_drafts_what_its_layer_would_in_transformers(generate, tmp_path, family, portable):
    checkpoint = checkpoints.save(tmp_path, family, "cpu")
    speculation = {"method": "mtp", "num_speculative_tokens": 3}
    result = generate(checkpoint, [prompt(59)], portable=portable, speculative_config=speculation)
    assert_exact(checkpoint, result["requests"])
    assert right_drafts(checkpoint, result, steps=5) == 1


def test_blocks_of_several_pages(generate, tmp_path):
    checkpoint = checkpoints.save(tmp_path, "deepseek_v32", "cpu")
    result = generate(
        checkpoint, [prompt(270)], portable=True, block_size=128, **settings(block_topk=3)
    )
    assert_matches(checkpoint, result["requests"][0], oracle.approximate(block_topk=3))


def test_torch_compile_leaves_the_picks_out_of_its_piecewise_graphs(in_engine, tmp_path):
    """Only the portable model is ever compiled, and only if vLLM's own graphs are switched off."""
    checkpoint = checkpoints.save(tmp_path, "deepseek_v32", "cpu")
    compiled = {"mode": "VLLM_COMPILE", "backend": "eager", "compile_sizes": []}
    compiled["pass_config"] = {"fuse_norm_quant": False, "fuse_act_quant": False}  # for GPUs only
    given = options("cpu", portable=True, enforce_eager=False, compilation_config=compiled)
    variables = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "0"}
    result, cuts = in_engine(
        "generate_in_pieces", checkpoint.path, [CROWDED], given, variables=variables
    )
    assert "vllm.cann_pick" in cuts
    assert_exact(checkpoint, result["requests"])


def test_mtp_reuses_its_picks_after_a_prefill_that_was_divided(generate, tmp_path):
    """GLM's later drafts attend to the first one's picks, which must lie in that token's row."""
    checkpoint = checkpoints.save(
        tmp_path, "glm_moe_dsa", "cpu", index_share_for_mtp_iteration=True
    )
    changes = {
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 3},
        "attention_config": {"sparse_mla_shard_q_min_tokens": 20},
    }
    one, two = (
        generate(checkpoint, [prompt(59)], new_tokens=3, tensor_parallel_size=ranks, **changes)
        for ranks in (1, 2)
    )
    assert two["divided_steps"] == 1
    assert two["drafts"][:2] == one["drafts"][:2]
    first_tokens = two["requests"][0]["tokens"][:60]
    assert two["drafts"][0][:1] == oracle.drafts(checkpoint, first_tokens, 1)
    assert two["drafts"][0] != oracle.drafts(checkpoint, first_tokens, 3)


def test_picks_reach_a_layer_that_shares_them_in_the_next_pipeline_stage(in_engine, tmp_path):
    checkpoint = checkpoints.save(tmp_path, "glm_moe_dsa", "cpu")
    given = options("cpu", pipeline_parallel_size=2)
    variables = {"VLLM_PP_LAYER_PARTITION": "1,2"}
    result = in_engine("generate", checkpoint.path, [CROWDED], given, variables=variables)
    assert_exact(checkpoint, result["requests"])
