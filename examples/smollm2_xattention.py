"""Make a real model's prefill sparse with XAttention, and see what that costs in perplexity.

    pip install ".[transformers]"
    python examples/smollm2_xattention.py --threshold 0.9 0.8

`--save FOLDER` also writes each layer's Q and K, for `cann-ops-tilelang xattn-check FOLDER/*.pt`.
"""

import argparse
import pydoc_data.topics
import statistics
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from cann_ops_tilelang import xattn_estimate
from cann_ops_tilelang.attention.xattention.agreement import density
from cann_ops_tilelang.cli._files import atomic_write
from cann_ops_tilelang.integrations.transformers import enable_xattention

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Layers(TorchFunctionMode):
    """Looks at each layer's Q and K on their way to the op, which keeps its mask to itself."""

    def __init__(self, folder: Path | None, **settings: Any) -> None:
        super().__init__()
        self.folder, self.settings, self.densities = folder, settings, []

    def __torch_function__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.cann_ops_tilelang.xattention_prefill.default:
            q, k, layer = *args[:2], len(self.densities)
            mask = xattn_estimate(q, k, **self.settings)[1]
            self.densities.append(density(mask))
            if self.folder:
                saved = {"Q": q.bfloat16(), "K": k.bfloat16(), "layer_id": layer, **self.settings}
                with atomic_write(self.folder / f"layer_{layer:02}.pt") as file:
                    torch.save(saved, file)
        return op(*args, **kwargs or {})


@torch.no_grad()
def perplexity(model: Any, ids: Tensor) -> float:
    hidden = model.model(ids[None], use_cache=False).last_hidden_state[0, :-1]
    losses = [
        torch.nn.functional.cross_entropy(model.lm_head(rows).float(), targets, reduction="none")
        for rows, targets in zip(hidden.split(512), ids[1:].split(512), strict=True)
    ]
    return float(torch.cat(losses).mean().exp())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: Python's own reference")
    parser.add_argument("--tokens", type=int, default=8192, help="default: %(default)s")
    parser.add_argument("--threshold", type=float, nargs="+", default=[0.9], help="default: 0.9")
    parser.add_argument("--block-size", type=int, choices=(64, 128), default=128)
    parser.add_argument("--stride", type=int, choices=(4, 8, 16), default=8)
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="for the last threshold's run")
    options = parser.parse_args()
    if not all(0 <= threshold <= 1 for threshold in options.threshold):
        parser.error("--threshold must be from 0 to 1")

    if options.text:
        text = options.text.read_text(encoding="utf-8-sig")
    else:
        text = "\n".join(pydoc_data.topics.topics.values())
    ids = AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids[: options.tokens]
    if options.tokens < 2 or len(ids) < 2:
        parser.error("perplexity needs at least 2 tokens")
    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
    device, dtype = (
        ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    model, ids = model.to(device), torch.tensor(ids, device=device)

    print(f"{len(ids):,} tokens, {dtype} on {device}\n{'attention':<16}density  perplexity")
    print(f"{'dense':<16}{1:7.1%}{perplexity(model, ids):12.3f}", flush=True)
    settings = {"block_size": options.block_size, "stride": options.stride}
    for threshold in options.threshold:
        enable_xattention(model, threshold=threshold, **settings)
        with Layers(options.save, threshold=threshold, **settings) as layers:
            result = perplexity(model, ids)
        kept = statistics.mean(layers.densities)
        print(f"{f'threshold {threshold:g}':<16}{kept:7.1%}{result:12.3f}", flush=True)


if __name__ == "__main__":
    main()
