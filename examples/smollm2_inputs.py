"""Make HISA's FP8 inputs from one attention layer of a real model.

    pip install transformers
    python examples/smollm2_inputs.py inputs.pt
    cann-ops-tilelang demo --input inputs.pt --k-block-size 64 --block-topk 32 --topk-tokens 512

SmolLM2 has no indexer of its own. One key head, and the query heads that share it, stand in.
The model reads 8,192 tokens at most. For a longer context:

    python examples/smollm2_inputs.py long.pt --long --tokens 131072 --layer 5
"""

import argparse
import ast
import pydoc_data.topics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang.cli._files import atomic_write

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 values, and for each vector the factor that gives `x` back."""
    scale = (x.float().abs().amax(-1) / torch.finfo(torch.float8_e4m3fn).max).clamp(min=1e-10)
    return (x / scale[..., None]).to(torch.float8_e4m3fn), scale


def indexer_inputs(q: Tensor, k: Tensor) -> dict[str, Tensor]:
    """The op's six tensors for causal attention of `q` [T, heads, D] on `k` [T, D]."""
    tokens, _, dim = q.shape
    q_fp8, q_scale = quantise(q)
    k_fp8, k_scale = quantise(k)

    # A query's factor is positive, so it passes through the ReLU and into the head's weight.
    weights = q_scale * dim**-0.5
    return {
        "q": q_fp8,
        "k": k_fp8,
        "k_scale": k_scale,
        "weights": weights,
        "cu_seqlen_ks": torch.zeros(tokens, dtype=torch.int32),
        "cu_seqlen_ke": torch.arange(1, tokens + 1, dtype=torch.int32),
    }


def queries_and_keys(text: str, tokens: int, layer: int) -> tuple[Tensor, Tensor]:
    """A layer's first key head and its query heads, after the rotary embedding."""
    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    seen = []

    def recording_attention(module: Any, q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Any:
        if module.layer_idx == layer:
            seen.append((q[0, : module.num_key_value_groups].transpose(0, 1), k[0, 0]))
        return AttentionInterface()["sdpa"](module, q, k, *args, **kwargs)

    AttentionInterface.register("recording", recording_attention)
    model = AutoModel.from_pretrained(MODEL, attn_implementation="recording", dtype=torch.float32)
    model.layers = model.layers[: layer + 1]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(text, truncation=True, max_length=tokens, return_tensors="pt").input_ids
    with torch.no_grad():
        model(ids, use_cache=False)
    return seen[0]


@torch.no_grad()
def long_queries_and_keys(text: str, tokens: int, layer: int) -> tuple[Tensor, Tensor]:
    """The same heads before the rotary embedding, as the model reads the text piece by piece."""
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32)
    attention = model.layers[layer].self_attn
    # The model now ends with the input of that layer's projections.
    model.norm, model.layers = model.layers[layer].input_layernorm, model.layers[:layer]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(text, truncation=True, max_length=tokens, return_tensors="pt").input_ids
    pieces = ids.split(model.config.max_position_embeddings, dim=1)
    states = torch.cat([model(piece, use_cache=False).last_hidden_state[0] for piece in pieces])
    q = attention.q_proj(states).unflatten(1, (-1, attention.head_dim))
    return q[:, : attention.num_key_value_groups], attention.k_proj(states)[:, : attention.head_dim]


def lengthened(text: str) -> str:
    """With the standard library's docstrings after it, and no paragraph twice."""
    documented = ast.Module, ast.ClassDef, ast.FunctionDef
    for module in sorted(Path(ast.__file__).parent.glob("[a-z]*.py")):
        nodes = [x for x in ast.walk(ast.parse(module.read_bytes())) if isinstance(x, documented)]
        text = "\n\n".join([text, *filter(None, map(ast.get_docstring, nodes))])
    return "\n\n".join(dict.fromkeys(text.split("\n\n")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: Python's own reference")
    parser.add_argument("--tokens", type=int, default=8192, help="default: %(default)s")
    parser.add_argument(
        "--layer", type=int, choices=range(30), default=15, metavar="0..29", help="default: 15"
    )
    parser.add_argument(
        "--long", action="store_true", help="read 8,192 tokens at a time; Q and K before RoPE"
    )
    options = parser.parse_args()

    if options.text:
        text = options.text.read_text(encoding="utf-8-sig")
    else:
        text = "\n".join(pydoc_data.topics.topics.values())
        text = lengthened(text) if options.long else text
    read = long_queries_and_keys if options.long else queries_and_keys
    q, k = read(text, options.tokens, options.layer)
    # Softmax ignores what all keys have in common, but ReLU would turn most scores into zero.
    inputs = indexer_inputs(q, k - k.mean(0))
    with atomic_write(options.output) as file:
        torch.save(inputs, file)
    print(f"Wrote {len(inputs['k']):,} tokens of layer {options.layer} to {options.output}")


if __name__ == "__main__":
    main()
