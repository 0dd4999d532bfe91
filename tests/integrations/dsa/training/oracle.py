"""The indexers' loss from the stock code's attention weights and scores, a document at a time."""

import contextlib
import inspect
import sys
from unittest import mock

import torch


def losses(stock, documents, picks=None):
    """The summed cross-entropy, and the summed KL twice: to each indexer's summed target, and as
    the mean over its layers' targets.

    `picks[document][layer]` are those of the layers with an indexer. Without them, all keys count.
    """
    sums = [
        _of_document(stock, ids, None if picks is None else picks[number])
        for number, ids in enumerate(documents)
    ]
    return [sum(each) for each in zip(*sums, strict=True)]


def _of_document(stock, ids, picks):
    length, groups = len(ids), []
    causal = torch.arange(length, device=ids.device).expand(length, -1)
    causal = causal.masked_fill(causal > causal.T, -1).int()

    def scored(indexer, _, keywords, __):
        chosen = causal if picks is None else picks[indexer.layer_idx]
        kept = (chosen[:, :, None] == causal[-1]).any(1)
        groups.append((_scores(indexer, keywords).masked_fill(~kept, -torch.inf), kept, []))
        return chosen[None]

    def attended(_, __, result):
        groups[-1][2].append(result[1][0].detach().double().sum(0))

    with contextlib.ExitStack() as hooks:
        for layer in stock.model.layers:
            hooks.enter_context(layer.self_attn.register_forward_hook(attended))
            if (indexer := layer.self_attn.indexer) is not None:
                hooks.enter_context(indexer.register_forward_hook(scored, with_kwargs=True))
        logits = stock(ids[None], use_cache=False).logits[0]

    entropy = torch.nn.functional.cross_entropy(logits[:-1].float(), ids[1:], reduction="sum")
    to_sums = sum(_kl(sum(masses), scores, kept) for scores, kept, masses in groups)
    of_means = sum(
        _kl(mass, scores, kept) / len(masses) for scores, kept, masses in groups for mass in masses
    )
    return entropy, to_sums, of_means


def _scores(indexer, keywords):
    """Its own code, but with gradients, and without the selection."""
    detached = {name: keywords[name].detach() for name in ("hidden_states", "q_resid")}
    modeling, forward = sys.modules[type(indexer).__module__], inspect.unwrap(type(indexer).forward)
    with (
        torch.enable_grad(),
        mock.patch.object(modeling, "select_indexer_tokens", lambda scores, *_, **__: scores),
    ):
        return forward(indexer, **keywords | detached)[0].double()


def _kl(mass, scores, kept):
    p = mass / mass.sum(1, keepdim=True)
    return (torch.xlogy(p, p)[kept] - p[kept] * scores.log_softmax(1)[kept]).sum()
