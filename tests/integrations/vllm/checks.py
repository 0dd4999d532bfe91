"""An engine's results against transformers'."""

import itertools
import operator
import statistics

import pytest
import torch

from tests.integrations.vllm import oracle

on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="vLLM would not take the CPU")


def assert_matches(checkpoint, request, pick=oracle.exact):
    """In FP32, the greedy tokens and their log-probabilities are the same."""
    new = torch.tensor(request["tokens"][request["prompt_length"] :])
    expected = oracle.log_probabilities(checkpoint, request["tokens"], pick)[-len(new) :]
    assert request["log_probabilities"] == pytest.approx(expected.amax(1).tolist(), abs=1e-3)
    assert torch.equal(new, expected.argmax(1))


def assert_differs(checkpoint, request, pick=oracle.exact):
    with pytest.raises(AssertionError):
        assert_matches(checkpoint, request, pick)


def assert_exact(checkpoint, requests):
    for request in requests:
        assert_matches(checkpoint, request)
    assert_differs(checkpoint, requests[0], oracle.dense)


def right_drafts(checkpoint, result, steps):
    """The share of MTP's drafts that are the oracle's, in the first steps of the last request."""
    request, right = result["requests"][-1], []
    tokens, known = request["tokens"], request["prompt_length"] + 1
    for drafts in result["drafts"][:steps]:
        right += map(operator.eq, drafts, oracle.drafts(checkpoint, tokens[:known], len(drafts)))
        accepted = itertools.takewhile(bool, map(operator.eq, drafts, tokens[known:]))
        known += len(list(accepted)) + 1
    return statistics.mean(right)
