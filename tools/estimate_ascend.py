"""Print the tables of docs/ascend.md: each stage's estimated cost on an Ascend 950PR.

It runs the generated AscendC on the model at full size, which takes a few minutes.
"""

import argparse
from collections import Counter, defaultdict

import torch

from cann_ops_tilelang import hisa_indexer
from cann_ops_tilelang.testing import ascend_model
from cann_ops_tilelang.traffic import ASCEND_950PR

CYCLES_PER_US = 1650
HEADS, DIM = 64, 128
PIPES = [
    *(f"cube {pipe}" for pipe in ("S", "MTE2", "MTE1", "M", "FIX")),
    *(f"vector {pipe}" for pipe in ("S", "MTE2", "V", "MTE3")),
]


def print_table(rows: int, keys: int) -> None:
    """For the last `rows` queries of one causal sequence of `keys`, at the default settings."""
    torch.manual_seed(0)
    with ascend_model(cores=ASCEND_950PR.cube_cores) as model:
        hisa_indexer(
            torch.randn(rows, HEADS, DIM).to(torch.float8_e4m3fn),
            torch.randn(keys, DIM).to(torch.float8_e4m3fn),
            torch.rand(keys) + 0.5,
            torch.randn(rows, HEADS),
            torch.zeros(rows, dtype=torch.int32),
            torch.arange(keys - rows + 1, keys + 1, dtype=torch.int32),
        )
    stages: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for launch in model.estimates:
        totals = {
            "cycles": launch.cycles,
            "read": launch.bytes_read,
            "written": launch.bytes_written,
        }
        stages[launch.kernel.removeprefix("hisa_")].update({**launch.busy, **totals})

    print(f"\n{rows:,} queries on {keys:,} keys. Pipes in thousands of cycles.\n")
    columns = ["Stage", "µs", "All", *PIPES, "Read, MB", "Written, MB", "Bound by"]
    print("|", " | ".join(columns), "|")
    print("|---" * len(columns) + "|")
    for name, stage in stages.items():
        cells = [
            f"`{name}`",
            f"{stage['cycles'] / CYCLES_PER_US:,.0f}",
            *(f"{stage[key] / 1e3:,.1f}" if stage[key] else "" for key in ("cycles", *PIPES)),
            *(f"{stage[key] / 1e6:,.1f}" for key in ("read", "written")),
            max(PIPES, key=stage.__getitem__),
        ]
        print("|", " | ".join(cells), "|")
    total = sum(stage["cycles"] for stage in stages.values()) / CYCLES_PER_US
    print(f"\nIn all, {total:,.0f} µs in {len(model.estimates)} launches.")
    scorer = stages["score_tokens"]
    if cube := scorer["cube M"]:
        print(f"The fine scorer takes {scorer['cycles'] / cube:.2f} times its cube.")
        # The model gives each core its own bandwidth, but they share one L2.
        l2_us = scorer["read"] / ASCEND_950PR.l2_bytes_per_second * 1e6
        if (l2_cycles := l2_us * CYCLES_PER_US) > scorer["cycles"]:
            print(f"Held to L2's rate, it takes {l2_us:,.0f} µs, {l2_cycles / cube:.2f} times.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=8192)
    parser.add_argument("--keys", type=int, nargs="+", default=[8192, 131_072])
    args = parser.parse_args()
    if not 0 < args.rows <= min(args.keys):
        parser.error(f"--rows must be from 1 to the fewest --keys, got {args.rows}")
    for keys in args.keys:
        print_table(args.rows, keys)


if __name__ == "__main__":
    main()
