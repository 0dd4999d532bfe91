"""Print the Ascend 950PR estimates of docs/performance.md, with each stage's cost on each pipe.

It runs the generated AscendC on the model, which takes a few minutes. Each workload starts with an
empty L2. To add one, write a function that returns a `Workload`, and list it in `main`.
"""

import argparse
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import torch

from cann_ops_tilelang import (
    attention_mass,
    compress_kv,
    hisa_indexer,
    hisa_indexer_paged,
    indexer_loss,
    mhc_post,
    mhc_pre,
    pool_index_pages,
    quantize_fp8,
    sparse_mla,
    store_index_keys,
    store_mla_kv,
)
from cann_ops_tilelang.bench.workloads.pages import blank_means, random_cache, written_slots
from cann_ops_tilelang.testing import ascend_model
from cann_ops_tilelang.testing._model.l2 import CYCLES_PER_SECOND
from cann_ops_tilelang.testing._model.results import Estimate
from cann_ops_tilelang.traffic import ASCEND_950PR

CYCLES_PER_US = CYCLES_PER_SECOND / 1e6
FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
INDEX_HEADS, INDEX_DIM, PAGE = 64, 128, 64
LATENT, ROPE = 512, 64
MLA_ROWS = {"BF16": (LATENT + ROPE, BF16), "FP8": (656, torch.uint8)}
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


def indexer_decoding(requests: int, keys: int, block_topk: int | None) -> Workload:
    pages = requests * keys // PAGE
    cache = random_cache(pages, PAGE, INDEX_DIM, torch.default_generator)
    means = blank_means(cache)
    pool_index_pages(cache, means, torch.arange(pages))
    run = partial(
        hisa_indexer_paged,
        torch.randn(requests, INDEX_HEADS, INDEX_DIM).to(FP8),
        cache,
        torch.randn(requests, INDEX_HEADS),
        torch.randperm(pages, dtype=torch.int32).view(requests, -1),
        torch.arange(requests + 1, dtype=torch.int32),
        torch.full((requests,), keys, dtype=torch.int32),
        means,
        block_topk=block_topk,
    )
    title = f"The paged indexer, {requests} requests of {keys:,} keys"
    if block_topk is None:
        return Workload(f"{title}, exact", run, cache.nbytes)
    kept_bytes = requests * block_topk * cache[0].nbytes
    return Workload(f"{title}, {block_topk} pages", run, means.nbytes + kept_bytes)


def indexer_candidates(rows: int, keys: int, count: int) -> Iterator[Workload]:
    """The last `rows` queries of one request, with `count` candidates and then exact."""
    q, weights = torch.randn(rows, INDEX_HEADS, INDEX_DIM).to(FP8), torch.randn(rows, INDEX_HEADS)
    k, k_scale = quantize_fp8(torch.randn(keys, INDEX_DIM))
    cache = random_cache(keys // PAGE, PAGE, INDEX_DIM, torch.default_generator)
    table = torch.randperm(len(cache), dtype=torch.int32)[None]
    ends = torch.arange(keys - rows + 1, keys + 1, dtype=torch.int32)
    edges = torch.tensor([0, rows], dtype=torch.int32)
    calls = {
        "a buffer": partial(hisa_indexer, q, k, k_scale, weights, torch.zeros_like(ends), ends),
        "pages": partial(hisa_indexer_paged, q, cache, weights, table, edges, ends),
    }
    for storage, call in calls.items():
        title = f"The indexer, {rows:,} queries on {keys:,} keys in {storage}"
        exact = partial(call, block_topk=None)
        yield Workload(f"{title}, {count:,} candidates", partial(exact, candidate_topk=count))
        yield Workload(f"{title}, exact", exact)


def distinct_picks(rows: int, keys: int, count: int) -> torch.Tensor:
    return torch.rand(rows, keys).topk(count).indices.sort().values.int()


def mla_prefill(queries: int, keys: int, count: int, heads: int = 64) -> Iterator[Workload]:
    """The backward pass reads what the forward pass has left, so both must run on the model."""
    q, kv = torch.randn(queries, heads, LATENT, dtype=BF16), torch.randn(keys, LATENT, dtype=BF16)
    inputs = q.requires_grad_(), kv.requires_grad_(), distinct_picks(queries, keys, count)
    forward = functools.cache(partial(sparse_mla, *inputs, LATENT**-0.5))
    title = f"Sparse MLA, {queries:,} queries of {heads} heads on {count:,} of {keys:,} keys"
    yield Workload(title, forward, flops=4 * q.numel() * count)
    backward = partial(forward().backward, torch.randn_like(q))
    yield Workload("Its backward pass", backward, flops=10 * q.numel() * count)


def sparse_loss(queries: int, keys: int, count: int, heads: int = 128) -> Iterator[Workload]:
    q, kv = (
        torch.randn(queries, heads, LATENT + ROPE, dtype=BF16),
        torch.randn(keys, LATENT + ROPE, dtype=BF16),
    )
    picks, lse = distinct_picks(queries, keys, count), torch.full((queries, heads), 8.0)
    case = f"{queries:,} queries on {count:,} of {keys:,} keys"
    mass = partial(attention_mass, q, kv, picks, lse, (LATENT + ROPE) ** -0.5)
    yield Workload(f"`attention_mass`, {heads} heads, {case}", mass, flops=2 * q.numel() * count)
    q, k = torch.randn(queries, INDEX_HEADS, INDEX_DIM), torch.randn(keys, INDEX_DIM)
    weights = torch.randn(queries, INDEX_HEADS) / INDEX_DIM
    leaves = [tensor.requires_grad_() for tensor in (q.to(BF16), k.to(BF16), weights)]
    loss = partial(indexer_loss, *leaves, picks, torch.rand(picks.shape))
    title = f"`indexer_loss` with its gradients, {case}"
    yield Workload(title, lambda: loss().backward(), flops=6 * q.numel() * count)


def mla_cache(form: str, slots: int) -> torch.Tensor:
    width, dtype = MLA_ROWS[form]
    return torch.empty(slots // PAGE, PAGE, width, dtype=dtype)


def mla_tokens(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    tokens = torch.randn(count, LATENT + ROPE, dtype=BF16)
    return tokens[:, :LATENT], tokens[:, LATENT:]


def mla_decoding(form: str, requests: int, keys: int, count: int, heads: int = 16) -> Workload:
    cache = mla_cache(form, requests * keys)
    slots = written_slots(requests, keys, PAGE, torch.default_generator).view(requests, keys)
    picks = slots.gather(1, distinct_picks(requests, keys, count).long()).int()
    for own in picks:
        store_mla_kv(*mla_tokens(count), cache, own)
    q = torch.randn(requests, heads, LATENT + ROPE, dtype=BF16)
    run = partial(sparse_mla, q, cache, picks, (LATENT + ROPE) ** -0.5)
    title = f"Sparse MLA, {requests} requests of {heads} heads on {count:,} {form} keys each"
    least = picks.numel() * cache[0, 0].nbytes + picks.nbytes + q.nbytes + q[..., :LATENT].nbytes
    return Workload(title, run, least)


def writers() -> Iterator[Workload]:
    """Each request writes `tokens` in a row, up to the end of a page."""
    for queries in (32, 1024):
        q = torch.randn(queries, INDEX_HEADS, INDEX_DIM, dtype=BF16)
        yield Workload(f"`quantize_fp8`, {queries:,} queries", partial(quantize_fp8, q))
    for requests, tokens in [(1, 1), (128, 1), (1, 8192)]:
        slots = written_slots(requests, tokens, PAGE, torch.default_generator)
        case, pages = f"{requests} x {tokens:,} tokens", int(slots.max()) // PAGE + 1
        cache = random_cache(pages, PAGE, INDEX_DIM, torch.default_generator)
        k = torch.randn(len(slots), INDEX_DIM, dtype=BF16)
        run = partial(store_index_keys, k, cache, slots, blank_means(cache))
        yield Workload(f"`store_index_keys` with means, {case}", run)
        for form in MLA_ROWS:
            inputs = *mla_tokens(len(slots)), mla_cache(form, pages * PAGE), slots
            yield Workload(f"`store_mla_kv` in {form}, {case}", partial(store_mla_kv, *inputs))


def compressor(tokens: int, ratio: int, width: int, overlap: bool) -> Iterator[Workload]:
    values, gates = (torch.randn(tokens, width).to(BF16).requires_grad_() for _ in range(2))
    bias, offsets = torch.randn(ratio, width), torch.tensor([0, tokens], dtype=torch.int32)
    call = partial(compress_kv, values, gates, offsets, ratio, bias=bias, overlap=overlap)
    case = f"{tokens:,} tokens of {width:,}, ratio {ratio}"
    yield Workload(f"`compress_kv`, forward, {case}", call)
    out, _ = call()
    yield Workload(f"`compress_kv`, backward, {case}", partial(out.backward, torch.randn_like(out)))


def mhc(tokens: int, channels: int, streams: int = 4) -> Iterator[Workload]:
    x, residual = torch.randn(tokens, channels), torch.randn(tokens, streams, channels)
    mixes = torch.rand(tokens, streams), torch.rand(tokens, streams, streams)
    inputs = [tensor.requires_grad_() for tensor in (x.to(BF16), residual.to(BF16), *mixes)]
    case = f"{tokens:,} tokens of {streams} x {channels:,}"
    yield Workload(f"`mhc_post`, forward, {case}", partial(mhc_post, *inputs))
    out = mhc_post(*inputs)
    yield Workload(f"`mhc_post`, backward, {case}", partial(out.backward, torch.randn_like(out)))


def mhc_pre_and_norm(tokens: int, channels: int, streams: int = 4) -> Iterator[Workload]:
    rows, depth = streams * (streams + 2), streams * channels
    residual, weight = torch.randn(tokens, streams, channels, dtype=BF16), torch.randn(rows, depth)
    tensors = residual, weight / depth**0.5, torch.ones(3), torch.randn(rows), torch.ones(channels)
    *inputs, norm_weight = (tensor.requires_grad_() for tensor in tensors)
    forward = functools.cache(partial(mhc_pre, *inputs, norm_weight=norm_weight))
    yield Workload(f"`mhc_pre`, forward, {tokens:,} tokens of {streams} x {channels:,}", forward)
    results = forward()[:3]
    backward = partial(torch.autograd.backward, results, [*map(torch.randn_like, results)])
    yield Workload("Its backward pass", backward)


def launches_of(workload: Workload) -> list[Estimate]:
    with ascend_model(cores=ASCEND_950PR.cube_cores) as model:
        workload.run()
    return model.estimates


def print_stages(launches: Sequence[Estimate]) -> None:
    stages: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for launch in launches:
        totals = asdict(launch)
        stages[totals.pop("kernel")].update({**totals.pop("busy"), **totals})
    used = [pipe for pipe in PIPES if any(stage[pipe] for stage in stages.values())]
    columns = ["Stage", "µs", "Cores", "Memory", *used, "GM, MB", "L2, MB", "Bound by"]
    print_header(columns)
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


def print_header(columns: Sequence[str]) -> None:
    print_row(columns)
    print("|---" * len(columns) + "|")


def in_brief(workloads: Iterable[Workload]) -> None:
    print()
    print_header(["Work", "µs", "GM, MB"])
    for workload in workloads:
        launches = launches_of(workload)
        cycles, size = sum(e.cycles for e in launches), sum(e.gm_bytes for e in launches)
        print_row([workload.title, f"{cycles / CYCLES_PER_US:,.1f}", f"{size / 1e6:,.2f}"])


def by_stage(workloads: Iterable[Workload]) -> None:
    for workload in workloads:
        launches = launches_of(workload)
        print(f"\n**{workload.title}:** {summary(workload, launches)}.\n")
        print_stages(launches)


def summary(workload: Workload, launches: Sequence[Estimate]) -> str:
    seconds = sum(launch.cycles for launch in launches) / CYCLES_PER_SECOND
    facts = [f"{seconds * 1e6:,.0f} µs"]
    if workload.flops:
        facts.append(f"{workload.flops / seconds / 1e12:,.0f} TFLOP/s")
    if workload.least_bytes:
        ratio = seconds * ASCEND_950PR.gm_bytes_per_second / workload.least_bytes
        facts.append(f"{ratio:.2f} times its {workload.least_bytes / 1e6:,.0f} MB at GM's rate")
    return ", ".join(facts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the tables to print (default: all)")
    parser.add_argument("--rows", type=int, default=8192, help="of the indexer's prefill")
    parser.add_argument("--keys", type=int, nargs="+", default=[8192, 131_072], help="likewise")
    args = parser.parse_args()
    if not 0 < args.rows <= min(args.keys):
        parser.error(f"--rows must be from 1 to the fewest --keys, got {args.rows}")
    tables: dict[str, Callable[[], None]] = {
        "indexer": lambda: by_stage(indexer_prefill(args.rows, keys) for keys in args.keys),
        "indexer-decoding": lambda: by_stage(indexer_decoding(32, 32_768, n) for n in (None, 128)),
        # 256 rows are one chunk of either mode, which a longer prefill repeats.
        "indexer-candidates": lambda: by_stage(indexer_candidates(256, 131_072, 8192)),
        "mla-prefill": lambda: by_stage(mla_prefill(1024, 4096, 640)),
        "mla-decoding": lambda: by_stage(mla_decoding(form, 128, 8192, 2048) for form in MLA_ROWS),
        "indexer-loss": lambda: by_stage(sparse_loss(512, 8192, 2048)),
        "writers": lambda: in_brief(writers()),
        "csa": lambda: by_stage(compressor(8192, 4, 1024, overlap=True)),
        "hca": lambda: by_stage(compressor(8192, 128, 512, overlap=False)),
        "mhc": lambda: by_stage(mhc(512, 7168)),
        "mhc-pre": lambda: by_stage(mhc_pre_and_norm(1024, 7168)),
    }
    if unknown := set(args.names) - set(tables):
        parser.error(f"a name must be one of {', '.join(tables)}, got {min(unknown)}")
    print("Estimates. Cores, Memory and the pipes are in thousands of cycles.")
    for name in args.names or tables:
        torch.manual_seed(0)
        tables[name]()


if __name__ == "__main__":
    main()
