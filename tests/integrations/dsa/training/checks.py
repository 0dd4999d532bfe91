"""The comparison of a training call with the oracle."""

import pytest
import torch

from tests.integrations.dsa.inputs import indexed_layers
from tests.integrations.dsa.training import oracle
from tests.integrations.dsa.training.inputs import (
    assert_close,
    gradients_of,
    of_indexers,
    packed,
    padded,
)
from tests.integrations.models import assert_matches

LENGTHS = 70, 1, 23
LAYOUTS = {
    "padded": padded,
    "positions": packed,
    "offsets": lambda *given: packed(*given, return_flash_attn_kwargs=True),
}


def with_picks(model, inputs):
    """The output, and for each document its tokens and each layer's picks within it."""
    found, layers = {}, indexed_layers(model)
    hooks = [
        layer.indexer.register_forward_hook(lambda x, _, picks: found.update({x.layer_idx: picks}))
        for layer in layers
        if layer.indexer is not None
    ]
    output = model(**inputs)
    for hook in hooks:
        hook.remove()
    real = inputs.get("attention_mask", inputs["input_ids"]).bool()
    firsts = torch.arange(real.shape[1], device=real.device) - inputs["position_ids"]
    within = {
        index: (picks - firsts[..., None]).clamp(min=-1)[real].split(LENGTHS)
        for index, picks in found.items()
    }
    picks = [{index: each[n] for index, each in within.items()} for n in range(len(LENGTHS))]
    return output, inputs["input_ids"][real].split(LENGTHS), picks if found else None


def assert_trains_as_the_oracle(ours, stock, stage, layout, device):
    output, documents, picks = with_picks(ours, LAYOUTS[layout](LENGTHS, device))
    tokens, labels = sum(LENGTHS), sum(LENGTHS) - len(LENGTHS)

    def run(model):
        if model is ours:
            output.loss.backward()
        else:
            entropy, to_sums, of_means = oracle.losses(model, documents, picks)
            (entropy / labels + to_sums / tokens).backward()
            kl = (to_sums if stage == "sparse" else of_means).item() / tokens
            error = 2e-2 if device == "cuda" else 1e-5
            assert output.indexer_loss.item() == pytest.approx(kl, rel=error)
            assert output.loss.item() == pytest.approx(entropy.item() / labels + kl, rel=error)
        return gradients_of(model)

    def joined(model):
        found = run(model)
        parts = of_indexers(found).values(), of_indexers(found, False).values()
        return [torch.cat([x.flatten().float() for x in part]) for part in parts]

    if device == "cuda":
        assert_matches(joined, ours, stock)
    else:
        assert_close(run(ours), run(stock))
