"""Give layers of SmolLM2 an indexer with the dense warm-up, and print what each mode's picks hold.

    pip install transformers
    python examples/smollm2_indexer.py --layers 5 15

The model is frozen, so it reads each text once, and the indexers learn from what it left. The last
text is held out. The model reads only 8,192 tokens, so the picks are scaled down with the keys: 128
of 8,192 are as few as DeepSeek's 2,048 of 131,072. An approximate mode scores four times as many.
"""

import argparse
import pydoc_data.topics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cann_ops_tilelang import dense_indexer_loss, hisa_indexer, hisa_recall, quantize_fp8

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
QUERIES, BLOCK = 128, 32  # the queries of a step, and the keys of one of HISA's blocks


class Reading(NamedTuple):
    """What one layer had for one text."""

    hidden: Tensor  # [T, width]
    cos: Tensor  # [T, D]
    sin: Tensor
    q: Tensor  # [T, heads, D]
    k: Tensor  # [T, kv heads, D]
    scale: float


class Indexer(nn.Module):
    """As DeepSeek's, with the model's head size and RoPE."""

    def __init__(self, width: int, heads: int, dim: int) -> None:
        super().__init__()
        self.heads, self.dim = heads, dim
        self.wq = nn.Linear(width, heads * dim, bias=False)
        self.wk = nn.Sequential(nn.Linear(width, dim, bias=False), nn.LayerNorm(dim))
        self.weights = nn.Linear(width, heads, bias=False)

    def forward(self, text: Reading, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The queries and weights of some rows, and all keys."""
        q = self.wq(text.hidden[rows]).unflatten(1, (self.heads, self.dim))
        q = rotate(q, text.cos[rows, None], text.sin[rows, None])
        k = rotate(self.wk(text.hidden), text.cos, text.sin)
        weights = self.weights(text.hidden[rows]) * (self.heads * self.dim) ** -0.5
        return q.to(DTYPE), k.to(DTYPE), weights


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


def causal(rows: Tensor) -> tuple[Tensor, Tensor]:
    return torch.zeros_like(rows), rows + 1


def mean_kl(indexer: Indexer, text: Reading, rows: Tensor) -> Tensor:
    teacher = text.q[rows], text.k, text.scale
    return dense_indexer_loss(*indexer(text, rows), *causal(rows), *teacher) / len(rows)


def warm_up(indexer: Indexer, texts: list[Reading], steps: int) -> None:
    optimizer = torch.optim.Adam(indexer.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, steps, pct_start=0.1)
    for step in range(steps):
        text = texts[step % len(texts)]
        rows = torch.randperm(len(text.hidden), device=DEVICE)[:QUERIES].sort().values
        mean_kl(indexer, text, rows).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@torch.no_grad()
def costs(indexer: Indexer, text: Reading, rows: Tensor, topk: int) -> Iterator[str]:
    """A line for each mode: its recall, and the share of the attention that its picks hold."""
    keys = text.k.float().repeat_interleave(text.q.shape[1] // text.k.shape[1], 1)
    logits = torch.einsum("thd,nhd->htn", text.q[rows].float(), keys) * text.scale
    is_later = torch.arange(len(keys), device=DEVICE) > rows[:, None]
    attention = logits.masked_fill(is_later, -torch.inf).softmax(2).mean(0)

    q, k, weights = indexer(text, rows)
    q, q_scale = quantize_fp8(q)
    inputs = q, *quantize_fp8(k), weights * q_scale, *causal(rows)
    modes: dict[str, dict[str, Any]] = {
        "exact": {"block_topk": None},
        "candidates": {"block_topk": None, "candidate_topk": 4 * topk},
        "blocks": {"block_topk": 4 * topk // BLOCK, "k_block_size": BLOCK},
    }
    picks = {name: hisa_indexer(*inputs, topk_tokens=topk, **mode) for name, mode in modes.items()}
    for name, chosen in ({"the best keys": attention.topk(topk).indices} | picks).items():
        held = attention.gather(1, chosen.clamp(min=0).long()) * (chosen >= 0)
        # The first token takes much of the attention, and every mode finds it.
        of_others = (held * (chosen > 0)).sum() / attention[:, 1:].sum()
        recall = f"{hisa_recall(chosen, picks['exact']):.1%}" if name in picks else ""
        yield f"{topk:5}  {name:13}  {recall:>6}  {held.sum(1).mean():9.1%}  {of_others:23.1%}"


@torch.no_grad()
def read(text: str, count: int, tokens: int, layers: list[int]) -> dict[int, list[Reading]]:
    """For each layer, its readings of the text's first `count` pieces."""
    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    readings: dict[int, list[Reading]] = {layer: [] for layer in layers}
    inputs: list[Tensor] = []

    def keep_inputs(_: Any, __: Any, given: dict[str, Any]) -> None:
        inputs[:] = (x[0].float() for x in (given["hidden_states"], *given["position_embeddings"]))

    def recording_attention(module: Any, q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Any:
        if module.layer_idx in readings:
            heads = (x[0].transpose(0, 1).contiguous() for x in (q, k))
            readings[module.layer_idx].append(Reading(*inputs, *heads, module.scaling))
        return AttentionInterface()["sdpa"](module, q, k, *args, **kwargs)

    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt", verbose=False).input_ids
    if ids.numel() < count * tokens:
        raise SystemExit(f"The text has {ids.numel():,} tokens, and {count * tokens:,} are needed.")
    AttentionInterface.register("recording", recording_attention)
    model = AutoModel.from_pretrained(MODEL, attn_implementation="recording", dtype=DTYPE)
    model.layers = model.layers[: max(layers) + 1]
    for layer in layers:
        model.layers[layer].self_attn.register_forward_pre_hook(keep_inputs, with_kwargs=True)
    model.to(DEVICE)
    for piece in ids.to(DEVICE).split(tokens, 1)[:count]:
        model(piece, use_cache=False)
    return readings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--layers", type=int, nargs="+", choices=range(30), default=[5, 15], metavar="0..29")
    add("--text", type=Path, help="a UTF-8 file; default: Python's own reference")
    add("--texts", type=int, default=4, help="pieces of it to learn from; default: %(default)s")
    add("--tokens", type=int, default=8192, help="in a piece; default: %(default)s")
    add("--steps", type=int, default=400, help="default: %(default)s")
    add("--heads", type=int, default=16, help="of an indexer; default: %(default)s")
    add("--topk", type=int, nargs="+", default=[128, 256], help="default: %(default)s")
    options = parser.parse_args()

    if options.text:
        text = options.text.read_text(encoding="utf-8-sig")
    else:  # Some paragraphs stand under several topics, and none may be both learnt and held out.
        paragraphs = "\n".join(pydoc_data.topics.topics.values()).split("\n\n")
        text = "\n\n".join(dict.fromkeys(paragraphs))
    readings = read(text, options.texts + 1, options.tokens, options.layers)
    # The last quarter's queries, which see more keys than any mode scores.
    rows = torch.linspace(0.75, 1, 2 * QUERIES, device=DEVICE).mul(options.tokens - 1).long()

    for layer, (*texts, held_out) in readings.items():
        torch.manual_seed(0)
        indexer = Indexer(held_out.hidden.shape[1], options.heads, held_out.q.shape[2]).to(DEVICE)
        before = mean_kl(indexer, held_out, rows).item()
        warm_up(indexer, texts, options.steps)
        after = mean_kl(indexer, held_out, rows).item()
        print(f"Layer {layer}: the held-out KL fell from {before:.3f} to {after:.3f}")
        print("picks  mode           recall  attention  without the first token")
        for topk in options.topk:
            print(*costs(indexer, held_out, rows, topk), sep="\n", flush=True)


if __name__ == "__main__":
    main()
