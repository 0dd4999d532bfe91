"""Serve one layer of DeepSeek's sparse attention, with random weights, as an engine would.

Requests arrive, share a pool of pages and leave. Prompts go in chunks, and on a GPU every decoding
step replays one graph. Afterwards plain PyTorch, which knows nothing of pages, checks the results.
A GPU or an Ascend 950 gets DeepSeek-V3.2's sizes, and a CPU small ones.
"""

import argparse
import contextlib
import itertools
import random
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm

from cann_ops_tilelang import (
    hisa_indexer_paged,
    quantize_fp8,
    sparse_mla,
    store_index_keys,
    store_mla_kv,
)
from cann_ops_tilelang.testing import ascend_model

PAGE, LATENT, ROPE, HEAD_DIM = 64, 512, 64, 128
SOFTMAX_SCALE = (HEAD_DIM + ROPE) ** -0.5


class Sizes(NamedTuple):
    hidden: int = 7168
    q_rank: int = 1536
    heads: int = 128
    index_heads: int = 64
    topk: int = 2048
    pages: int = 2048  # in the pool, which can't hold all the requests at once
    batch: int = 16  # the most requests that run together
    chunk: int = 4096  # the most tokens in a prefill step
    requests: int = 24
    longest_prompt: int = 16_000
    longest_reply: int = 128


SMALL = Sizes(
    hidden=128,
    q_rank=64,
    heads=4,
    index_heads=8,
    topk=64,
    pages=12,
    batch=3,
    chunk=96,
    requests=8,
    longest_prompt=300,
    longest_reply=12,
)


class Batch(NamedTuple):
    x: Tensor
    context_lens: Tensor
    slot_mapping: Tensor
    block_table: Tensor
    cu_seqlens_q: Tensor


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    """RoPE on the last 64 columns of [T, ..., D]."""
    frequencies = torch.logspace(0, -4, ROPE // 2 + 1, device=x.device)[:-1]
    angles = positions.view(-1, *[1] * (x.dim() - 1)) * frequencies
    cos, sin = angles.cos(), angles.sin()
    rest, a, b = x.tensor_split([-ROPE, -ROPE // 2], -1)
    return torch.cat((rest, (a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype)), -1)


class Layer:
    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        def weight(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=device) * shape[-2] ** -0.5

        self.q_down = weight(sizes.hidden, sizes.q_rank)
        self.q_up = weight(sizes.q_rank, sizes.heads * (HEAD_DIM + ROPE))
        self.kv_down = weight(sizes.hidden, LATENT + ROPE)
        self.k_up = weight(sizes.heads, LATENT, HEAD_DIM)
        self.v_up = weight(sizes.heads, LATENT, HEAD_DIM)
        self.out = weight(sizes.heads * HEAD_DIM, sizes.hidden)
        self.index_q = weight(sizes.q_rank, sizes.index_heads * HEAD_DIM)
        self.index_k = weight(sizes.hidden, HEAD_DIM)
        self.index_weights = weight(sizes.hidden, sizes.index_heads)

        self.topk = sizes.topk
        self.index_cache = torch.empty(sizes.pages, PAGE, 132, dtype=torch.uint8, device=device)
        self.mla_cache = torch.empty(sizes.pages, PAGE, 656, dtype=torch.uint8, device=device)

    def keys(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The latent values, the RoPE values and the indexer's key."""
        latent, rope = rotate(x @ self.kv_down, positions).split([LATENT, ROPE], -1)
        index_k = rotate(layer_norm(x @ self.index_k, [HEAD_DIM]), positions)
        return rms_norm(latent, [LATENT]), rope, index_k

    def queries(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Those of the attention, in latent space, and the indexer's with their weights."""
        low_rank = rms_norm(x @ self.q_down, [len(self.q_up)])
        q = rotate((low_rank @ self.q_up).unflatten(1, (-1, HEAD_DIM + ROPE)), positions)
        absorbed = torch.einsum("thd,hld->thl", q[..., :HEAD_DIM], self.k_up)
        index_q = rotate((low_rank @ self.index_q).unflatten(1, (-1, HEAD_DIM)), positions)
        return torch.cat((absorbed, q[..., HEAD_DIM:]), -1), index_q, x @ self.index_weights

    def output(self, attended: Tensor) -> Tensor:
        return torch.einsum("thl,hld->thd", attended, self.v_up).flatten(1) @ self.out

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The output, and for the check the slots that each row attended to."""
        x, context_lens, slot_mapping, block_table, cu_seqlens_q = batch
        latent, rope, index_k = self.keys(x, context_lens - 1)
        store_mla_kv(latent, rope, self.mla_cache, slot_mapping)
        store_index_keys(index_k, self.index_cache, slot_mapping, scale_format="fp32")

        q, index_q, weights = self.queries(x, context_lens - 1)
        index_q, scale = quantize_fp8(index_q, power_of_two=True)
        step = index_q, self.index_cache, weights * scale, block_table, cu_seqlens_q, context_lens
        picks = hisa_indexer_paged(*step, topk_tokens=self.topk, slots=True, scale_format="fp32")
        return self.output(sparse_mla(q, self.mla_cache, picks, SOFTMAX_SCALE)), picks


@dataclass
class Request:
    x: Tensor  # the prompt and the reply, as one layer can't sample its next input
    prompt: int
    done: int = 0
    pages: list[int] = field(default_factory=list)
    # The position, the output and the picks of its last row in each step.
    results: list[tuple[int, Tensor, Tensor]] = field(default_factory=list)

    def slots(self, start: int, end: int) -> list[int]:
        return [self.pages[i // PAGE] * PAGE + i % PAGE for i in range(start, end)]


# Requests, each with the number of its tokens that a step takes.
Work = list[tuple[Request, int]]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Engine:
    def __init__(self, layer: Layer, sizes: Sizes) -> None:
        self.layer, self.sizes, self.device = layer, sizes, layer.out.device
        self.tokens, self.steps, self.seconds = Counter(), Counter(), Counter()
        self.graph = None
        self.graph_inputs = self.batch([], padding=sizes.batch)
        layer(self.graph_inputs)  # compiles the kernels, and writes nothing
        if self.device.type == "cuda":
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.graph_outputs = layer(self.graph_inputs)

    def batch(self, work: Work, padding: int = 0) -> Batch:
        """A row of padding has no request, no keys and no slot."""
        width = pages_for(self.sizes.longest_prompt + self.sizes.longest_reply)
        x, lengths, slots, table, starts = [], [], [], [], [0]
        for request, count in work:
            start, end = request.done, request.done + count
            x.append(request.x[start:end])
            lengths += range(start + 1, end + 1)
            slots += request.slots(start, end)
            table.append(request.pages + [-1] * (width - len(request.pages)))
            starts.append(starts[-1] + count)
        x.append(self.layer.out.new_zeros(padding, self.sizes.hidden))
        lists = zip((lengths, slots, table, starts), (0, -1, [-1] * width, starts[-1]), strict=True)
        padded = [torch.tensor(each + [fill] * padding, dtype=torch.int32) for each, fill in lists]
        return Batch(torch.cat(x), *(each.to(self.device) for each in padded))

    def decode(self, work: Work) -> tuple[Tensor, Tensor]:
        batch = self.batch(work, padding=self.sizes.batch - len(work))
        if self.graph is None:
            return self.layer(batch)
        for captured, fresh in zip(self.graph_inputs, batch, strict=True):
            captured.copy_(fresh)
        self.graph.replay()
        return self.graph_outputs

    def step(self, kind: str, work: Work) -> None:
        started = time.perf_counter()
        out, picks = self.decode(work) if kind == "decoding" else self.layer(self.batch(work))
        torch.get_device_module(self.device).synchronize()
        self.seconds[kind] += time.perf_counter() - started
        self.steps[kind] += 1
        ends = itertools.accumulate(count for _, count in work)
        for (request, count), end in zip(work, ends, strict=True):
            self.tokens[kind] += count
            request.done += count
            request.results.append((request.done - 1, out[end - 1].clone(), picks[end - 1].clone()))

    def serve(self, requests: list[Request]) -> None:
        longest = self.sizes.longest_prompt + self.sizes.longest_reply
        for request in requests:
            for place, pages in (("pool", self.sizes.pages), ("block table", pages_for(longest))):
                if pages_for(len(request.x)) > pages:
                    raise ValueError(
                        f"a request must fit the {place}, which holds {pages * PAGE:,} tokens, "
                        f"got one of {len(request.x):,}"
                    )
            if not 1 <= request.prompt < len(request.x):
                raise ValueError(
                    "a request must have a prompt and a reply, got a prompt of "
                    f"{request.prompt:,} of its {len(request.x):,} tokens"
                )

        waiting, running, free = list(requests), [], list(range(self.sizes.pages))
        random.shuffle(free)
        while waiting or running:
            room = len(free) * PAGE if len(running) < self.sizes.batch else 0
            if waiting and len(waiting[0].x) <= room:
                running.append(request := waiting.pop(0))
                request.pages = [free.pop() for _ in range(pages_for(len(request.x)))]

            chunks, budget = [], self.sizes.chunk
            for request in running:
                if (count := min(request.prompt - request.done, budget)) > 0:
                    chunks.append((request, count))
                    budget -= count
            if chunks:
                self.step("prefill", chunks)
            if replying := [(each, 1) for each in running if each.done >= each.prompt]:
                self.step("decoding", replying)

            # Pages are never cleared: the next request finds this one's keys in them.
            free += [page for each in running if each.done == len(each.x) for page in each.pages]
            running = [each for each in running if each.done < len(each.x)]


def rounded_to_fp8(x: Tensor) -> Tensor:
    """With a power of two for each 128 columns."""
    groups = x.float().unflatten(-1, (-1, 128))
    scale = (groups.abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    return ((groups / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2)


def check(layer: Layer, request: Request) -> tuple[float, float]:
    """How far the picks are from the best, and the outputs from dense attention to those picks.

    A matmul's last bits depend on its batch, and FP8 magnifies them. That may swap keys that nearly
    tie, so picks are judged by their scores.
    """
    rows, outs, picks = zip(*request.results, strict=True)
    x, out, picks = request.x, torch.stack(outs).float(), torch.stack(picks)
    positions = torch.arange(len(x), device=x.device)
    rows = positions[list(rows)]
    latent, rope, index_k = layer.keys(x, positions)
    q, index_q, weights = layer.queries(x[rows], rows)

    slots = torch.tensor(request.slots(0, len(x)), device=x.device)
    visible = positions <= rows[:, None]
    picked = visible & torch.stack([torch.isin(slots, row) for row in picks])
    wanted = (rows + 1).clamp(max=layer.topk)
    assert picked.sum(1).equal(wanted), "a row lacks some of its picks"
    assert (picks >= 0).sum(1).equal(wanted), "a row picked a key that is not its own"

    dots = rounded_to_fp8(index_q) @ rounded_to_fp8(index_k).T
    scores = torch.einsum("th,thn->tn", weights.float(), dots.relu_())
    best_left = scores.where(visible & ~picked, -torch.inf).amax(1)
    worst_picked = scores.where(picked, torch.inf).amin(1)
    miss = ((best_left - worst_picked) / scores.std(1)).clamp(min=0).max().item()
    assert miss < 0.2, f"a key that was left out beats a pick by {miss:.2f} standard deviations"

    kv = torch.cat((rounded_to_fp8(latent), rope), -1)
    logits = (q.float() @ kv.T * SOFTMAX_SCALE).where(picked[:, None], -torch.inf)
    expected = layer.output((logits.softmax(-1) @ kv[:, :LATENT]).bfloat16()).float()
    error = ((out - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    assert error < 0.02, f"an output is off by {error:.1%}"
    return miss, error


def main(sizes: Sizes, device: torch.device) -> None:
    random.seed(0)
    torch.manual_seed(0)
    layer, requests = Layer(sizes, device), []
    for _ in range(sizes.requests):
        prompt = random.randint(1, sizes.longest_prompt)
        length = prompt + random.randint(1, sizes.longest_reply)
        requests.append(Request(layer.out.new_empty(length, sizes.hidden).normal_(), prompt))

    engine = Engine(layer, sizes)
    engine.serve(requests)
    used = sum(len(request.pages) for request in requests)
    print(f"{len(requests)} requests took {used:,} pages from a pool of {sizes.pages:,}")
    for kind, seconds in engine.seconds.items():
        tokens, steps = engine.tokens[kind], engine.steps[kind]
        speed = f"{seconds / steps * 1e3:.2f} ms a step, {tokens / seconds:,.0f} tokens/s"
        print(f"{kind}: {tokens:,} tokens in {steps} steps, {speed}")

    miss, error = map(max, zip(*(check(layer, request) for request in requests), strict=True))
    print(f"picks within {miss:.3f} standard deviations of the best, outputs within {error:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--ascend-model",
        action="store_true",
        help="run the Ascend kernels on the CPU model, whose speed says nothing of a chip's",
    )
    on_model = parser.parse_args().ascend_model
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if not on_model and accelerator is not None and accelerator.type in ("cuda", "npu"):
        main(Sizes(), accelerator)
    else:
        with ascend_model(cores=2) if on_model else contextlib.nullcontext():
            main(SMALL, torch.device("cpu"))
