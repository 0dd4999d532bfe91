"""Run every op's CUDA kernels, on small inputs, under a tool of compute-sanitizer.

Each case has a process of its own. The exit status is 1 if any of them draws a report.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import cann_ops_tilelang as ops
from cann_ops_tilelang.attention import xattention
from cann_ops_tilelang.attention.hisa.cuda import launcher
from cann_ops_tilelang.attention.hisa.cuda.plan import Schedule
from cann_ops_tilelang.attention.hisa.paged.cuda import launcher as paged_launcher
from cann_ops_tilelang.attention.norm_rope.op import norm_rope


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def integers(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def indexer(block_topk: int | None) -> None:
    """Few rows and many take different kernels."""
    k, k_scale = ops.quantize_fp8(normal(3000, 128))
    for rows in (3, 300):
        q, _ = ops.quantize_fp8(normal(rows, 64, 128))
        ends = torch.arange(3001 - rows, 3001, dtype=torch.int32)
        settings = {"block_topk": block_topk, "topk_tokens": 256}
        ops.hisa_indexer(q, k, k_scale, torch.rand(rows, 64), 0 * ends, ends, **settings)


def paged_indexer(block_topk: int | None) -> None:
    cache = torch.zeros(100, 64, 132, dtype=torch.uint8)
    means = torch.zeros(100, 144, dtype=torch.uint8)
    ops.store_index_keys(normal(6400, 128), cache, torch.arange(6400), means, scale_format="fp32")
    q, _ = ops.quantize_fp8(normal(4, 64, 128))
    table = torch.randperm(100, dtype=torch.int32).view(2, 50)
    batch = torch.rand(4, 64), table, integers(0, 1, 4), integers(3000, 2498, 2499, 2500)
    settings = {"block_topk": block_topk, "topk_tokens": 256, "scale_format": "fp32"}
    ops.hisa_indexer_paged(q, cache, *batch, means, **settings)


def long_rows(candidate_topk: int | None, paged: bool) -> None:
    """The schedule brings small inputs to the kernels for long rows. The last keys all tie."""
    keys, page = 5000, 32
    table = torch.randperm(keys // page + 1, dtype=torch.int32)
    slots = (table[:, None] * page + torch.arange(page)).flatten()[:keys]
    cache = torch.zeros(len(table), page, 132, dtype=torch.uint8)
    schedule = Schedule(min_filtered_rows=140) if candidate_topk else Schedule(chunk_mib=1)
    settings = {"block_topk": None, "topk_tokens": 256, "candidate_topk": candidate_topk}
    drawn = normal(keys, 128)
    tied = drawn[:1].expand_as(drawn)
    shapes = [(drawn, 3), (drawn, 20), (drawn, 140), (tied, 3), (tied, 140)]
    for k, rows in shapes if candidate_topk else [(drawn, 400)]:
        q, _ = ops.quantize_fp8(normal(rows, 64, 128))
        weights, ends = torch.rand(rows, 64), torch.arange(keys + 1 - rows, keys + 1).int()
        ends[1] = 1000  # a row that is short
        out = torch.empty(rows, 256, dtype=torch.int32)
        if paged:
            ops.store_index_keys(k, cache, slots, scale_format="fp32")
            wide_table = torch.nn.functional.pad(table[None], (0, 1000))  # so that rows are split
            batch = wide_table, integers(0, rows), ends, None, None
            paged_launcher.hisa_indexer_paged(
                out,
                q,
                cache,
                weights,
                *batch,
                **settings,
                slots=True,
                scale_format="fp32",
                per_request=False,
                schedule=schedule,
            )
        else:
            windows = torch.full_like(ends, 37), ends, None, 128
            launcher.hisa_indexer(
                out, q, *ops.quantize_fp8(k), weights, *windows, **settings, schedule=schedule
            )


def small_pages() -> None:
    """Enough rows to be scored key-major. All keep page 0 of the request, the cache's last."""
    cache = torch.zeros(100, 32, 132, dtype=torch.uint8)
    means = torch.zeros(100, 144, dtype=torch.uint8)
    ops.store_index_keys(normal(3200, 128), cache, torch.arange(3200), means, scale_format="fp32")
    q, _ = ops.quantize_fp8(normal(300, 64, 128))
    table = torch.arange(100, dtype=torch.int32).flip(0)[None]
    batch = torch.rand(300, 64), table, integers(0, 300), torch.arange(2901, 3201).int()
    settings = {"block_topk": 16, "topk_tokens": 256, "scale_format": "fp32"}
    ops.hisa_indexer_paged(q, cache, *batch, means, **settings)


def mla(heads: int, form: str) -> None:
    """With few queries their lists are split. With many, a persistent CTA has several."""
    trains = form in ("backward", "deterministic")
    torch.use_deterministic_algorithms(form == "deterministic")
    kv = normal(640, 576).requires_grad_(trains)
    if form == "fp8":
        keys, kv = kv, torch.zeros(10, 64, 656, dtype=torch.uint8)
        ops.store_mla_kv(keys[:, :512], keys[:, 512:], kv, torch.arange(640))
    for tokens in (2,) if trains else (2, 140 if heads > 16 else 600):
        indices = torch.randint(-20, 640, (tokens, 260), dtype=torch.int32)
        out = ops.sparse_mla(normal(tokens, heads, 576), kv, indices, 0.05, sinks=torch.ones(heads))
        if trains:
            out.sum().backward()


def mla_two_caches(heads: int, form: str) -> None:
    """The lists name each cache's last slot, and some past it."""
    trains = form in ("backward", "deterministic")
    torch.use_deterministic_algorithms(form == "deterministic")
    dim, width, dtype, settings = {
        "v4": (512, 584, torch.uint8, {}),
        "e4m3": (576, 576, torch.float8_e4m3fn, {"kv_scale": 0.02}),
        "vllm_ascend": (576, 656, torch.float8_e4m3fn, {"cache_format": "vllm_ascend"}),
    }.get(form, (512, 512, torch.bfloat16, {}))
    kv, extra_kv = (torch.empty(256 // page, page, width, dtype=dtype) for page in (64, 2))
    for cache in (kv, extra_kv):
        tokens = (normal(260, 512), None) if trains else normal(260, dim).split([dim - 64, 64], 1)
        ops.store_mla_kv(*tokens, cache, torch.arange(-2, 258), **settings)
        cache.requires_grad_(trains)
    for queries in (2,) if trains else (2, 140 if heads > 16 else 600):
        window, picks = (
            torch.randint(-20, 276, (queries, n), dtype=torch.int32) for n in (70, 200)
        )
        window[:, 0] = picks[:, -1] = 255
        extra = {"extra_kv": extra_kv, "extra_indices": picks}
        out = ops.sparse_mla(normal(queries, heads, dim), kv, window, 0.05, **extra, **settings)
        if trains:
            out.sum().backward()


def attention_mass(heads: int, dim: int) -> None:
    """With few queries their lists are split. With many, a persistent CTA has several."""
    for tokens in (2, 140):
        indices = torch.randint(-20, 660, (tokens, 260), dtype=torch.int32)
        indices[1, 64:] = -1
        q, lse = normal(tokens, heads, dim), torch.ones(tokens, heads)
        ops.attention_mass(q, normal(640, dim), indices, lse, 0.05, offsets=torch.arange(tokens))


def indexer_loss(heads: int, dim: int, deterministic: bool = False) -> None:
    """One row has no key, and one a single tile of them."""
    indices = torch.randint(-20, 660, (5, 330), dtype=torch.int32)
    indices[0], indices[1, 9:] = -1, -1
    leaves = [
        x.requires_grad_() for x in (normal(5, heads, dim), normal(640, dim), torch.rand(5, heads))
    ]
    torch.use_deterministic_algorithms(deterministic)
    ops.indexer_loss(*leaves, indices, torch.rand(5, 330), offsets=torch.arange(5)).backward()


def dense_indexer_loss(dim: int, teacher: tuple[int, ...]) -> None:
    """Documents that end inside tiles, and then padding that is NaN."""
    starts = integers(0, 70, 270).repeat_interleave(integers(70, 200, 9))
    ends = torch.arange(1, 280).where(starts < 270, 0)
    q, k = normal(279, 11, dim), normal(279, dim)
    q[270:], k[270:] = torch.nan, torch.nan
    indexer = q.requires_grad_(), k.requires_grad_(), normal(279, 11) / 32
    teacher_q, teacher_k = normal(279, 6, teacher[-1]), normal(279, *teacher)
    for lse in (None, torch.rand(279, 6)):
        ops.dense_indexer_loss(*indexer, starts, ends, teacher_q, teacher_k, 0.05, lse=lse)


def nsa_layer(schedule: str = "auto") -> ops.NativeSparseAttention:
    settings = {"rope_theta": 1e4, "topk": 5, "window_size": 100, "schedule": schedule}
    return ops.NativeSparseAttention(128, 8, 2, 64, **settings, dtype=torch.bfloat16)


def nsa_training(schedule: str) -> None:
    nsa_layer(schedule)(normal(600, 128), integers(0, 100, 600)).sum().backward()


def nsa_decoding() -> None:
    layer = nsa_layer()
    cache = layer.new_cache(2, 512)
    layer(normal(600, 128), integers(0, 100, 600), cache)
    layer(normal(2, 128), integers(0, 1, 2), cache)


def xattention_prefill(block_size: int) -> None:
    ops.xattention_prefill(*normal(3, 1, 2, 700, 128), block_size=block_size)


def xattention_stages() -> None:
    scores = xattention.flat_group_gemm_fuse_reshape(*normal(2, 1, 2, 1024, 128), 8, 0, 128)
    peaks, sums = xattention.softmax_compute_partial_stats(scores, 16, 16, 0.01)
    merged = xattention.merge_softmax_stats([peaks], [sums])
    blocks = xattention.softmax_normalize_and_block_sum(scores, *merged, 16, 16, 0, 128, 0.01)
    xattention.find_blocks_chunked(blocks, 0, 0.9)


def compress_kv(ratio: int, overlap: bool, width: int, dtype: torch.dtype) -> None:
    """The offsets are bad, and some CTAs take more than one entry of the backward pass."""
    tokens = 70 * ratio + 3
    values, gates = (normal(tokens, width).to(dtype).requires_grad_() for _ in range(2))
    bias = torch.randn(ratio, width) if dtype is torch.bfloat16 else None
    offsets = integers(1, ratio, -5, *[3 * ratio + 2] * 300, 2 * tokens)
    ops.compress_kv(values, gates, offsets, ratio, bias=bias, overlap=overlap)[0].sum().backward()


def norm_and_rotation(dim: int, rope_dim: int, eps: float | None, dtype: torch.dtype) -> None:
    x, (cos, sin) = normal(7, 3, dim).to(dtype), normal(2, 7, rope_dim).to(dtype)
    norm_rope(x, cos, sin, eps=eps, overwrite=True)
    norm_rope(x.requires_grad_(), cos, sin, eps=eps).sum().backward()


def mhc() -> None:
    x = normal(5, 1024).requires_grad_()
    ops.mhc_post(x, normal(5, 4, 1024), torch.rand(5, 4), torch.rand(5, 4, 4)).sum().backward()


def mhc_pre(streams: int, channels: int) -> None:
    """Both ops, and both passes. The last tile of tokens is not full."""
    rows, residual = streams * (streams + 2), normal(301, streams, channels)
    parameters = torch.randn(rows, streams * channels) / 64, torch.ones(3), torch.randn(rows)
    norm_weight = normal(channels)
    for leaf in residual, *parameters, norm_weight:
        leaf.requires_grad_()
    x, post, comb, pre = ops.mhc_pre(residual, *parameters, norm_weight=norm_weight)
    results = ops.mhc_post_pre(
        x, residual, post, comb, *parameters, norm_weight=norm_weight, pre=pre
    )
    sum(each.sum() for each in results if each is not None).backward()


CASES: dict[str, Callable[[], None]] = {
    "indexer_exact": partial(indexer, None),
    "indexer_blocks": partial(indexer, 8),
    "indexer_candidates": partial(long_rows, 1024, paged=False),
    "indexer_long_rows": partial(long_rows, None, paged=False),
    "paged_exact": partial(paged_indexer, None),
    "paged_blocks": partial(paged_indexer, 16),
    "paged_candidates": partial(long_rows, 1024, paged=True),
    "paged_blocks_of_32": small_pages,
    **{
        f"mla_{heads}_{form}": partial(mla, heads, form)
        for heads in (16, 64)
        for form in ("bf16", "fp8", "backward", "deterministic")
    },
    **{
        f"mla_two_{heads}_{form}": partial(mla_two_caches, heads, form)
        for heads, forms in [
            (8, ["v4"]),
            (16, ["v4", "e4m3", "vllm_ascend", "deterministic"]),
            (64, ["v4", "e4m3", "vllm_ascend", "backward"]),
        ]
        for form in forms
    },
    "mla_5_bf16": partial(mla, 5, "bf16"),
    "mla_two_5_v4": partial(mla_two_caches, 5, "v4"),
    "compress_kv_csa": partial(compress_kv, 4, True, 1024, torch.bfloat16),
    "compress_kv_hca": partial(compress_kv, 128, False, 512, torch.bfloat16),
    "compress_kv_odd": partial(compress_kv, 5, True, 38, torch.float32),
    "norm_rope_output": partial(norm_and_rotation, 512, 64, None, torch.bfloat16),
    "norm_rope_odd": partial(norm_and_rotation, 22, 6, 0.1, torch.float32),
    "attention_mass_100": partial(attention_mass, 100, 576),
    "attention_mass_47": partial(attention_mass, 47, 512),
    "indexer_loss_47": partial(indexer_loss, 47, 128),
    "indexer_loss_3": partial(indexer_loss, 3, 32),
    "indexer_loss_deterministic": partial(indexer_loss, 47, 128, deterministic=True),
    "dense_loss_latent": partial(dense_indexer_loss, 128, (576,)),
    "dense_loss_grouped": partial(dense_indexer_loss, 32, (2, 64)),
    **{f"{schedule}_training": partial(nsa_training, schedule) for schedule in ("nsa", "fsa")},
    "nsa_decoding": nsa_decoding,
    **{f"xattention_{size}": partial(xattention_prefill, size) for size in (64, 128)},
    "xattention_stages": xattention_stages,
    "mhc": mhc,
    "mhc_pre_4096": partial(mhc_pre, 4, 4096),
    "mhc_pre_7168": partial(mhc_pre, 4, 7168),
    "mhc_pre_71": partial(mhc_pre, 3, 71),
}


def check(tool: str, logs: Path, name: str) -> bool:
    """The first run compiles, which under the sanitizer would be slow."""
    case = [sys.executable, __file__, "--alone", name]
    subprocess.run(case, check=True, stdout=subprocess.DEVNULL)
    prefixes = "hisa|mla|compress|norm|indexer_loss|round|nsa|xattn|mhc|quantize|clear"
    ours = f"--kernel-name=regex=^({prefixes})_"
    command = ["compute-sanitizer", f"--tool={tool}", ours, "--error-exitcode=1", *case]
    # Within a block of PyTorch's caching allocator, memcheck would miss an access past a tensor.
    variables = os.environ | ({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else {})
    result = subprocess.run(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    (logs / f"{name}.txt").write_text(result.stdout)
    sys.stdout.write(f"{name}: {result.stdout.splitlines()[-1].strip('= ')}\n")
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"of {', '.join(CASES)}")
    parser.add_argument("--tool", default="racecheck", help="or memcheck, or synccheck")
    parser.add_argument("--logs", type=Path, default=Path("build/sanitizer"))
    parser.add_argument("--alone", choices=CASES, help="run this case, without the sanitizer")
    args = parser.parse_args()
    if args.alone:
        torch.manual_seed(0)
        with torch.device("cuda"):
            CASES[args.alone]()
        torch.cuda.synchronize()
        return 0
    args.logs.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as threads:
        return int(not all(list(threads.map(partial(check, args.tool, args.logs), args.cases))))


if __name__ == "__main__":
    sys.exit(main())
