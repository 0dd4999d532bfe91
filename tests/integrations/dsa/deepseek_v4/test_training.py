"""`train_indexer` on DeepSeek-V4."""

import copy

import pytest
import torch

from cann_ops_tilelang.integrations.transformers import enable_dsa
from cann_ops_tilelang.integrations.transformers._dsa import chunks
from tests.integrations.dsa.deepseek_v4.inputs import (
    CSA,
    HCA,
    indexer_of,
    picks_of,
    stock_model,
)
from tests.integrations.dsa.training.inputs import (
    assert_close,
    both_stages,
    gradients_of,
    loss_and_gradients,
    of_indexers,
    packed,
    padded,
)
from tests.integrations.models import assert_matches


def stock_kl(stock, ids, picks):
    """One document's sum, from the stock weights and scores. Without picks, all entries count."""
    indexer, length, seen = indexer_of(stock), len(ids), {}
    entries = torch.arange((length + 3) // 4, device=ids.device)
    if picks is None:
        visible = torch.arange(1, length + 1, device=ids.device)[:, None] // 4
        picks = entries.where(entries < visible, -1)
    with (
        indexer.register_forward_pre_hook(lambda _, x: (x[0].detach(), x[1].detach(), *x[2:])),
        indexer.register_forward_hook(lambda *_: picks[None].long()),
        indexer.scorer.register_forward_hook(lambda _, __, x: seen.update(scores=x[0].double())),
        stock.model.layers[0].self_attn.register_forward_hook(
            lambda _, __, x: seen.update(mass=x[1][0, :, :, length:].detach().double().sum(0))
        ),
    ):
        stock(ids[None], use_cache=False)
    kept = (picks[3:, :, None] == entries).any(1)
    p = seen["mass"][3:] / seen["mass"][3:].sum(1, keepdim=True)
    log_q = seen["scores"][3:].masked_fill(~kept, -torch.inf).log_softmax(1)
    return (torch.xlogy(p, p)[kept] - p[kept] * log_q[kept]).sum()


@both_stages
@pytest.mark.parametrize("layout", [padded, packed])
@pytest.mark.usefixtures("short_chunks")
def test_the_loss_is_that_of_the_stock_weights_and_scores(device, stage, layout):
    lengths, topk = ((450, 2, 83), 64) if device == "cuda" else ((210, 2, 27), 8)
    stock = stock_model(device, [CSA], index_topk=topk).train()
    ours, inputs = enable_dsa(copy.deepcopy(stock)), layout(lengths, device)
    real = inputs.get("attention_mask", inputs["input_ids"]).bool()
    documents, picks = inputs["input_ids"][real].split(lengths), [None] * 3
    if stage == "sparse":
        picks = picks_of(ours, lambda model: model(**inputs))[real].split(lengths)
        if layout is packed:
            picks = [*picks[:2], (picks[2] - lengths[0] // 4).clamp(min=-1)]
    loss = enable_dsa(ours, train_indexer=stage)(**inputs).indexer_loss

    def run(model):
        kl = loss
        if model is not ours:
            kl = sum(map(stock_kl, [model] * 3, documents, picks)) / sum(lengths)
            assert loss.item() == pytest.approx(kl.item(), rel=2e-2 if device == "cuda" else 1e-5)
        kl.backward()
        found = gradients_of(model)
        assert found.keys() == of_indexers(found).keys()
        return found

    if device == "cuda":
        assert_matches(
            lambda model: torch.cat([x.flatten().float() for x in run(model).values()]), ours, stock
        )
    else:
        assert_close(run(ours), run(stock))


@both_stages
@pytest.mark.parametrize("reentrant", [False, True], ids=["graph", "reentrant"])
def test_checkpointing_and_recomputed_chunks_change_no_gradient(stage, reentrant, monkeypatch):
    model = stock_model(layer_types=[HCA, CSA, HCA], index_topk=4).train()
    enable_dsa(model, train_indexer=stage)
    loss, expected = loss_and_gradients(model, padded((40, 21)))
    monkeypatch.setattr(chunks, "_TOKENS", 30)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    again, got = loss_and_gradients(model, padded((40, 21)))
    torch.testing.assert_close(again, loss)
    assert_close(got, expected)


@both_stages
def test_each_stage_lowers_the_kl(stage):
    model = enable_dsa(stock_model(layer_types=[CSA], index_topk=8).train(), train_indexer=stage)
    optimizer, losses = torch.optim.Adam(indexer_of(model).parameters(), 3e-3), []
    for _ in range(12):
        losses.append(model(**packed((70, 50))).indexer_loss)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.6 * losses[0]
