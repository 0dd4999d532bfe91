"""Print how much of the exact top 2,048 the indexer finds, at each of the benchmark's lengths.

    python examples/smollm2_inputs.py long.pt --long --tokens 131072 --layer 5
    python examples/recall_by_length.py long.pt

The file holds one causal sequence. Each shape takes its first keys.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from cann_ops_tilelang import hisa_indexer, hisa_recall
from cann_ops_tilelang.bench.workloads.hisa import Hisa

ROWS, TOPK, CANDIDATES = 64, 2048, 8192
# Queries, keys and block size. The last two stand in for decoding steps.
SHAPES = [
    (8192, 8192, 128),
    (32_768, 32_768, 128),
    (8192, 65_536, 128),
    (8192, 131_072, 128),
    (1024, 131_072, 128),
    (8192, 32_768, 64),
    (8192, 131_072, 64),
    (64, 32_768, 64),
    (64, 131_072, 64),
]


def recall(inputs: Sequence[Tensor], queries: int, keys: int, block_size: int) -> float:
    """Over evenly spaced rows, among those that ask and see more keys than they keep."""
    q, k, k_scale, weights, start, end = inputs
    asking = ((end > max(keys - queries, TOPK)) & (end <= keys)).nonzero().flatten()
    rows = asking[torch.linspace(0, len(asking) - 1, ROWS).round().long()]
    q = q.view(torch.uint8)[rows].view(q.dtype)
    sample = q, k[:keys], k_scale[:keys], weights[rows], start[rows], end[rows]
    picks = hisa_indexer(*sample, k_block_size=block_size, block_topk=CANDIDATES // block_size)
    return hisa_recall(picks, hisa_indexer(*sample, block_topk=None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("input", type=Path, help="as smollm2_inputs.py writes it")
    saved = torch.load(parser.parse_args().input, weights_only=True)
    names = "q", "k", "k_scale", "weights", "cu_seqlen_ks", "cu_seqlen_ke"
    model = [saved[name] for name in names]

    print("queries     keys  block  random    file")
    for queries, keys, block_size in SHAPES:
        if keys <= len(saved["k"]):
            random = Hisa(queries, keys).inputs(torch.device("cpu"))
            shares = [f"{recall(x, queries, keys, block_size):6.1%}" for x in (random, model)]
            print(f"{queries:7,}  {keys:7,}  {block_size:5}", *shares, sep="  ", flush=True)


if __name__ == "__main__":
    main()
