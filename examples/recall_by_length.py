"""Print how much of the exact top 2,048 the indexer finds, at each of the benchmark's lengths.

    python examples/smollm2_inputs.py long.pt --long --tokens 131072 --layer 5
    python examples/recall_by_length.py long.pt

The file holds one causal sequence. Each shape takes its first keys. Every mode keeps 8,192 keys for
its second pass: as candidates, in 64 blocks of 128, or in 128 blocks of 64.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import hisa_indexer, hisa_recall
from cann_ops_tilelang.bench.workloads.hisa import Hisa

ROWS, TOPK, CANDIDATES = 64, 2048, 8192
# Queries and keys. The last two stand in for decoding steps.
SHAPES = [
    (8192, 8192),
    (32_768, 32_768),
    (8192, 32_768),
    (8192, 65_536),
    (8192, 131_072),
    (1024, 131_072),
    (8192, 1_048_576),
    (64, 32_768),
    (64, 131_072),
]
MODES: dict[str, dict[str, Any]] = {
    "candidates": {"block_topk": None, "candidate_topk": CANDIDATES},
    "blocks of 128": {"k_block_size": 128, "block_topk": CANDIDATES // 128},
    "blocks of 64": {"k_block_size": 64, "block_topk": CANDIDATES // 64},
}


def recalls(inputs: Sequence[Tensor], queries: int, keys: int) -> list[float]:
    """Each mode's, over evenly spaced rows among those that see more keys than they keep."""
    q, k, k_scale, weights, start, end = inputs
    asking = ((end > max(keys - queries, TOPK)) & (end <= keys)).nonzero().flatten()
    rows = asking[torch.linspace(0, len(asking) - 1, ROWS).round().long()]
    q = q.view(torch.uint8)[rows].view(q.dtype)
    sample = q, k[:keys], k_scale[:keys], weights[rows], start[rows], end[rows]
    exact = hisa_indexer(*sample, block_topk=None)
    return [hisa_recall(hisa_indexer(*sample, **mode), exact) for mode in MODES.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("input", type=Path, help="as smollm2_inputs.py writes it")
    saved = torch.load(parser.parse_args().input, weights_only=True)
    names = "q", "k", "k_scale", "weights", "cu_seqlen_ks", "cu_seqlen_ke"

    print("queries       keys   input", *(f"{mode:>13}" for mode in MODES), sep="  ")
    for queries, keys in SHAPES:
        sources: dict[str, Sequence[Tensor]] = {
            "random": Hisa(queries, keys).inputs(torch.device("cpu"))
        }
        if keys <= len(saved["k"]):
            sources["file"] = [saved[name] for name in names]
        for source, inputs in sources.items():
            shares = [f"{share:13.1%}" for share in recalls(inputs, queries, keys)]
            print(f"{queries:7,}  {keys:9,}  {source:>6}", *shares, sep="  ", flush=True)


if __name__ == "__main__":
    main()
