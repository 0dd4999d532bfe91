"""The indexers' loss from the stock code's attention weights and scores, a document at a time."""

import contextlib
import inspect
import math
import sys
from unittest import mock

import torch
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from tests.integrations.dsa.inputs import indexed_layers, selection_of


def losses(stock, documents, picks=None):
    """The summed cross-entropy, and the summed KL twice: to each indexer's summed target, and as
    the mean over its layers' targets. Where keys are pooled, the first is over the pools, and the
    second over their tokens, each of which has its pool's score.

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

    size = stock.config.get_text_config().index_group_size

    def by_pool(x):
        return pad(x, (0, -length % size)).unflatten(1, (-1, size))

    def scored(indexer, _, keywords, __):
        chosen = causal if picks is None else picks[indexer.layer_idx]
        kept = by_pool((chosen[:, :, None] == causal[-1]).any(1)).all(2)
        groups.append((_scores(indexer, keywords), kept, []))
        return chosen[None]

    def attended(_, __, result):
        groups[-1][2].append(by_pool(result[1][0].detach().double().sum(0)))

    with contextlib.ExitStack() as hooks:
        for layer in indexed_layers(stock):
            hooks.enter_context(layer.register_forward_hook(attended))
            if (indexer := layer.indexer) is not None:
                hooks.enter_context(indexer.register_forward_hook(scored, with_kwargs=True))
        logits = stock(ids[None], use_cache=False).logits[0]

    entropy = torch.nn.functional.cross_entropy(logits[:-1].float(), ids[1:], reduction="sum")
    to_sums = sum(
        _kl(sum(_normalized(mass, kept) for mass in masses).sum(2, True), scores, kept)
        for scores, kept, masses in groups
    )
    of_means = sum(
        _kl(mass, scores, kept) / len(masses) for scores, kept, masses in groups for mass in masses
    )
    return entropy, to_sums, of_means


def _scores(indexer, keywords):
    """Its own code, but with gradients, and without the selection."""
    names = keywords.keys() & {"hidden_states", "q_resid", "position_embeddings"}
    detached = {name: tree_map_only(torch.Tensor, torch.detach, keywords[name]) for name in names}
    modeling, forward = sys.modules[type(indexer).__module__], inspect.unwrap(type(indexer).forward)
    with (
        torch.enable_grad(),
        mock.patch.object(modeling, selection_of(modeling), lambda scores, *_, **__: scores),
    ):
        return forward(indexer, **keywords | detached)[0].double()


def _normalized(mass, kept):
    return mass / (mass * kept[..., None]).sum((1, 2), keepdim=True)


def _kl(mass, scores, kept):
    """`mass` has a last axis for the keys that share a score."""
    mass, scores, kept = (x[kept.any(1)] for x in (mass, scores, kept))
    logs = scores.masked_fill(~kept, -torch.inf).log_softmax(1)[kept] - math.log(mass.shape[2])
    p = _normalized(mass, kept)[kept]
    return (torch.xlogy(p, p) - p * logs[:, None]).sum()
