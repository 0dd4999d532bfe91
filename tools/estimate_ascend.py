"""Print the tables of docs/ascend.md: each stage's estimated cost on an Ascend 950PR.

It runs the generated AscendC on the model, which takes a few minutes. Each workload starts with an
empty L2. To add one, write a function that returns a `Workload`, and list it in `main`.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import torch

from cann_ops_tilelang import hisa_indexer, hisa_indexer_paged
from cann_ops_tilelang.bench.pages import random_cache
from cann_ops_tilelang.testing import ascend_model
from cann_ops_tilelang.testing._model.l2 import CYCLES_PER_SECOND
from cann_ops_tilelang.testing._model.results import Estimate
from cann_ops_tilelang.traffic import ASCEND_950PR

CYCLES_PER_US = CYCLES_PER_SECOND / 1e6
FP8 = torch.float8_e4m3fn
INDEX_HEADS, INDEX_DIM, PAGE = 64, 128, 64
PIPES = [
    *(f"cube {pipe}" for pipe in ("S", "MTE2", "MTE1", "M", "FIX")),
    *(f"vector {pipe}" for pipe in ("S", "MTE2", "V", "MTE3")),
]


@dataclass(frozen=True)
class Workload:
    title: str
    run: Callable[[], object]
    least_bytes: int = 0  # that any kernel must move to or from GM, to compare the time with
    flops: int = 0


def indexer_prefill(rows: int, keys: int) -> Workload:
    """The last `rows` queries of one causal sequence of `keys`, at the default settings."""
    run = partial(
        hisa_indexer,
        torch.randn(rows, INDEX_HEADS, INDEX_DIM).to(FP8),
        torch.randn(keys, INDEX_DIM).to(FP8),
        torch.rand(keys) + 0.5,
        torch.randn(rows, INDEX_HEADS),
        torch.zeros(rows, dtype=torch.int32),
        torch.arange(keys - rows + 1, keys + 1, dtype=torch.int32),
    )
    return Workload(f"The indexer, {rows:,} queries on {keys:,} keys", run)


def exact_decoding(requests: int, keys: int) -> Workload:
    pages = requests * keys // PAGE
    cache = random_cache(pages, PAGE, INDEX_DIM, torch.default_generator)
    run = partial(
        hisa_indexer_paged,
        torch.randn(requests, INDEX_HEADS, INDEX_DIM).to(FP8),
        cache,
        torch.randn(requests, INDEX_HEADS),
        torch.randperm(pages, dtype=torch.int32).view(requests, -1),
        torch.arange(requests + 1, dtype=torch.int32),
        torch.full((requests,), keys, dtype=torch.int32),
    )
    return Workload(f"Exact decoding, {requests} requests of {keys:,} keys", run, cache.nbytes)


def print_stages(launches: Sequence[Estimate]) -> None:
    stages: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for launch in launches:
        totals = asdict(launch)
        stages[totals.pop("kernel")].update({**totals.pop("busy"), **totals})
    used = [pipe for pipe in PIPES if any(stage[pipe] for stage in stages.values())]
    columns = ["Stage", "µs", "Cores", "Memory", *used, "GM, MB", "L2, MB", "Bound by"]
    print_row(columns)
    print("|---" * len(columns) + "|")
    for name, stage in stages.items():
        cycles = [stage[key] for key in ("core_cycles", "memory_cycles", *used)]
        waits_for_memory = stage["memory_cycles"] > stage["core_cycles"]
        print_row(
            [
                f"`{name.removeprefix('hisa_')}`",
                f"{stage['cycles'] / CYCLES_PER_US:,.1f}",
                *(f"{count / 1e3:,.1f}" if count else "" for count in cycles),
                *(f"{stage[key] / 1e6:,.1f}" for key in ("gm_bytes", "l2_bytes")),
                "memory" if waits_for_memory else max(used, key=stage.__getitem__),
            ]
        )


def print_row(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|")


def report(workload: Workload) -> None:
    with ascend_model(cores=ASCEND_950PR.cube_cores) as model:
        workload.run()
    seconds = sum(launch.cycles for launch in model.estimates) / CYCLES_PER_SECOND
    facts = [f"{seconds * 1e6:,.0f} µs"]
    if workload.flops:
        facts.append(f"{workload.flops / seconds / 1e12:,.0f} TFLOP/s")
    if workload.least_bytes:
        ratio = seconds * ASCEND_950PR.gm_bytes_per_second / workload.least_bytes
        facts.append(f"{ratio:.2f} times its {workload.least_bytes / 1e6:,.0f} MB at GM's rate")
    print(f"\n**{workload.title}:** {', '.join(facts)}.\n")
    print_stages(model.estimates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the workloads to run (default: all)")
    parser.add_argument("--rows", type=int, default=8192, help="of the indexer's prefill")
    parser.add_argument("--keys", type=int, nargs="+", default=[8192, 131_072], help="likewise")
    args = parser.parse_args()
    if not 0 < args.rows <= min(args.keys):
        parser.error(f"--rows must be from 1 to the fewest --keys, got {args.rows}")
    workloads = {
        "indexer": [partial(indexer_prefill, args.rows, keys) for keys in args.keys],
        "exact-decoding": [partial(exact_decoding, 32, 32_768)],
    }
    if unknown := set(args.names) - set(workloads):
        parser.error(f"a workload must be one of {', '.join(workloads)}, got {min(unknown)}")
    print("Estimates. Cores, Memory and the pipes are in thousands of cycles.")
    for name in args.names or workloads:
        for make in workloads[name]:
            torch.manual_seed(0)
            report(make())


if __name__ == "__main__":
    main()
