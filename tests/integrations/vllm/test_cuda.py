"""On a GPU, in BF16 and with graphs, against transformers and vLLM's own back end.

No run may compile after start-up, as `engine.watch` sees to.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.integrations.vllm import checkpoints, oracle
from tests.integrations.vllm.checks import right_drafts
from tests.integrations.vllm.inputs import options, prompt, settings
from tools.time_vllm import ENGINES

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
MTP = {"method": "mtp", "num_speculative_tokens": 3}
FP8_CACHE = {"kv_cache_dtype": "fp8"}

# Chunks that are too long for a graph, then piecewise graphs on a cached prefix, then full ones.
BATCHES = (
    [prompt(2500), prompt(1300, seed=1), prompt(900, seed=2), prompt(5, seed=3)],
    [prompt(2000) + prompt(6, seed=4), prompt(800, seed=2)],
    [prompt(1290, seed=1)],
)
NEW_TOKENS = 150


@pytest.fixture
def generate(in_engine):
    def run(checkpoint, *, portable=False, **changes):
        given = options("cuda", **changes)
        arguments = checkpoint.path, BATCHES, given, NEW_TOKENS
        result = in_engine("generate", *arguments, prompt_logprobs=True, portable=portable)
        assert ("nvidia" not in result["model"]) == portable
        assert result["requests"][-1]["cached"] >= 1216
        return result

    return run


def side_by_side(*runs):
    with ThreadPoolExecutor(len(runs)) as threads:
        return [each.result() for each in [threads.submit(run) for run in runs]]


def errors(checkpoint, result, pick=oracle.exact):
    """The mean error of a token's log-probability: in the prompts, and after them."""
    in_prompts, generated = [], []
    for request in result["requests"]:
        got, tokens = torch.tensor(request["log_probabilities"]), request["tokens"]
        expected = oracle.log_probabilities(checkpoint, tokens, pick)
        error = expected.gather(1, torch.tensor(tokens[1:])[:, None])[-len(got) :, 0] - got
        in_prompts.append(error[:-NEW_TOKENS])
        generated.append(error[-NEW_TOKENS:])
    means = torch.stack([torch.cat(each).abs().mean() for each in (in_prompts, generated)])
    print(result["model"], pick.__name__, means)
    return means


@pytest.mark.parametrize(
    ("family", "block_fp8", "changes"),
    [
        ("deepseek_v32", False, {"speculative_config": NGRAM}),
        ("glm_moe_dsa", True, {"speculative_config": MTP, **FP8_CACHE}),
    ],
    ids=["v32-ngram", "glm-mtp-fp8_weights-fp8_cache"],
)
def test_as_close_to_transformers_as_the_stock_back_end(
    generate, tmp_path, family, block_fp8, changes
):
    """The portable model is what Ampere and compute capability 10 get."""
    checkpoint = checkpoints.save(tmp_path, family, "cuda", block_fp8=block_fp8)
    stock, *ours = side_by_side(
        lambda: generate(checkpoint, **changes, **ENGINES["stock"]),
        lambda: generate(checkpoint, **changes),
        lambda: generate(checkpoint, **changes, portable=True),
    )
    assert "tilelang" not in stock["modules"]
    # All get the same prompts. Each generates its own tokens, so that mean varies more.
    limits = errors(checkpoint, stock) * torch.tensor([1.1, 1.25])
    for result in ours:
        assert result["counters"]["vllm:spec_decode_num_draft_tokens"] > 0
        assert (errors(checkpoint, result) <= limits).all()
    assert (errors(checkpoint, ours[0], oracle.dense) > 2 * limits).all()
    if changes["speculative_config"] is MTP:
        shares = [right_drafts(checkpoint, result, steps=60) for result in (stock, *ours)]
        print("right drafts", shares)
        assert min(shares[1:]) > 0.75 * shares[0] > 0.25


@pytest.mark.parametrize(
    ("setting", "changes"),
    [
        ({"block_topk": 8}, {"speculative_config": MTP}),
        ({"candidate_topk": 256}, {"enforce_eager": True}),
    ],
    ids=["blocks-mtp", "candidates-eager"],
)
def test_an_approximate_setting_is_the_one_that_runs(generate, tmp_path, setting, changes):
    checkpoint = checkpoints.save(tmp_path, "deepseek_v32", "cuda")
    result = generate(checkpoint, **changes, **settings(**setting))
    approximate, exact = (
        errors(checkpoint, result, pick) for pick in (oracle.approximate(**setting), oracle.exact)
    )
    assert approximate[0] < exact[0] / 2
    assert (approximate[1] < exact[1] / 2) == ("block_topk" in setting)
