"""What the engine should generate: transformers, with its indexers' inputs rounded to FP8."""

import contextlib
import functools
import sys
from unittest import mock

import torch

from cann_ops_tilelang import hisa_indexer


def exact(q, k, k_scale, weights, topk):
    scores = torch.einsum("th,ths->ts", weights, (q.float() @ k.float().T).relu()) * k_scale
    is_visible = torch.ones_like(scores, dtype=torch.bool).tril()
    order = scores.where(is_visible, -torch.inf).argsort(dim=1, descending=True, stable=True)
    return order.where(is_visible.gather(1, order), -1)[:, :topk]


def dense(q, k, k_scale, weights, topk):
    """A control, which a working indexer must differ from."""
    return exact(q, k, k_scale, weights, len(k))


def approximate(prompt_length=None, block_topk=None, candidate_topk=None):
    """By `hisa_indexer`, which has its own oracle. The rows from `prompt_length` on are exact."""

    def pick(q, k, k_scale, weights, topk):
        ends = torch.arange(1, len(q) + 1, dtype=torch.int32)
        picks = hisa_indexer(
            *(each.cpu() for each in (q, k, k_scale, weights)),
            torch.zeros_like(ends),
            ends,
            k_block_size=64,
            block_topk=block_topk,
            topk_tokens=topk,
            candidate_topk=candidate_topk,
        ).to(q.device)
        if prompt_length is not None:
            picks[prompt_length:] = exact(q, k, k_scale, weights, topk)[prompt_length:]
        return picks

    return pick


@torch.no_grad()
def log_probabilities(checkpoint, tokens, pick=exact):
    """[len(tokens) - 1, vocabulary]: of each token after the first."""
    model = checkpoint.model
    with _picking(model, pick):
        ids = torch.tensor([tokens[:-1]], device=model.device)
        return model(ids, use_cache=False).logits[0].log_softmax(-1).cpu()


@torch.no_grad()
def drafts(checkpoint, tokens, count):
    """What MTP proposes after these tokens."""
    model, drafter = checkpoint.model, checkpoint.drafter
    ids = torch.tensor(tokens, device=model.device)
    with _picking(model, exact), _picking(drafter, exact):
        hidden = model.model(ids[None, :-1], use_cache=False).last_hidden_state[0]
        for _ in range(count):
            last = drafter(model.model.embed_tokens(ids[1:]), hidden)[-1:]
            ids, hidden = (
                torch.cat((ids, model.lm_head(last).argmax(-1))),
                torch.cat((hidden, last)),
            )
    return ids[len(tokens) :].tolist()


@contextlib.contextmanager
def _picking(model, pick):
    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if name.endswith(".indexer"):
                forward = functools.partial(_index, module, pick)
                stack.enter_context(mock.patch.object(module, "forward", forward))
        yield


def _index(indexer, pick, hidden_states, q_resid, position_embeddings, **_):
    family = sys.modules[type(indexer).__module__]
    is_interleaved = getattr(indexer.config, "indexer_rope_interleave", False)
    rotate = (
        family.apply_rotary_pos_emb_interleave if is_interleaved else family.apply_rotary_pos_emb
    )
    q = indexer.wq_b(q_resid).unflatten(-1, (indexer.n_heads, -1))
    k = indexer.k_norm(indexer.wk(hidden_states)).unsqueeze(2)
    q[..., :64], k[..., :64] = rotate(
        q[..., :64], k[..., :64], *position_embeddings, unsqueeze_dim=2
    )
    (q, q_scale), (k, k_scale) = _to_fp8(q[0]), _to_fp8(k[0, :, 0])
    weights = indexer.weights_proj(hidden_states)[0] * q_scale
    return pick(q, k, k_scale, weights, indexer.index_topk)[None].int()


def _to_fp8(x):
    scale = torch.exp2(torch.log2(x.abs().amax(-1).clamp(min=1e-4) / 448).ceil())
    return (x / scale[..., None]).to(torch.float8_e4m3fn), scale
