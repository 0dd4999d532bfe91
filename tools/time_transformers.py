"""Time one full-width layer of transformers on a GPU, stock and ours, and print Markdown tables.

    python tools/time_transformers.py --tokens 8192 32768 131072

Weights are random. A time is the median between two events, so it includes any wait for the host.
"""

import argparse
import copy
import functools
import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModel, DeepseekV4Config, DeepseekV32Config, LlamaConfig

from cann_ops_tilelang import xattn_estimate
from cann_ops_tilelang.attention.xattention.agreement import density
from cann_ops_tilelang.integrations.transformers import enable_dsa, enable_mhc, enable_xattention

ONE_LAYER = {"num_hidden_layers": 1, "vocab_size": 256}
DEEPSEEK = DeepseekV32Config(**ONE_LAYER, intermediate_size=64)  # its MLP is not timed
FEW_EXPERTS = {"n_routed_experts": 6, "moe_intermediate_size": 8}
V4_PRO = {"hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536, "o_groups": 16}
V4_LAYERS = {  # The config's defaults are Flash's.
    "Flash, CSA": {"layer_types": ["compressed_sparse_attention"]},
    "Flash, HCA": {"layer_types": ["heavily_compressed_attention"]},
    "Flash, window": {"layer_types": ["sliding_attention"]},
    "Pro, CSA": {"layer_types": ["compressed_sparse_attention"], "index_topk": 1024, **V4_PRO},
}
LLAMA_8B = LlamaConfig(**ONE_LAYER, intermediate_size=14_336, num_key_value_heads=8)


def build(config: Any) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def prompt(model: Any, tokens: int) -> Callable[..., Any]:
    """It is of random embeddings, so that no token repeats."""
    embeddings = torch.randn(1, tokens, model.config.hidden_size, device="cuda", dtype=model.dtype)
    return lambda model, **others: model(inputs_embeds=embeddings, use_cache=True, **others)


def measure(run: Callable[[], Any], module: nn.Module, repeats: int = 5) -> tuple[float, float]:
    """The ms that `module` takes in a run, and the GiB that it allocates at its peak."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times, allocated = [], {}

    def before(*_: Any) -> None:
        torch.cuda.reset_peak_memory_stats()
        allocated["before"] = torch.cuda.memory_allocated()
        start.record()

    def after(*_: Any) -> None:
        end.record()
        allocated["peak"] = torch.cuda.max_memory_allocated()

    with module.register_forward_pre_hook(before), module.register_forward_hook(after):
        for _ in range(1 + repeats):
            run()
            end.synchronize()
            times.append(start.elapsed_time(end))
    return statistics.median(times[1:]), (allocated["peak"] - allocated["before"]) / 2**30


def cells(run: Callable[[], Any], module: nn.Module) -> list[str]:
    try:
        milliseconds, gibibytes = measure(run, module)
    except torch.OutOfMemoryError:
        return ["out of memory", ""]
    return [f"{milliseconds:.4g}", f"{gibibytes:.2f}"]


def deepseek(lengths: list[int]) -> Iterator[list[str]]:
    stock = build(DEEPSEEK)
    models = stock, enable_dsa(copy.deepcopy(stock))
    yield ["Tokens", "Pass", "Stock, ms", "GiB", "`enable_dsa`, ms", "GiB"]
    for tokens in lengths:
        prefill = prompt(stock, tokens)
        step = functools.partial(decode, prompt(stock, 1), prefill(models[1]).cache)
        for name, run in (("prefill", prefill), ("decoding step", step)):
            row = [f"{tokens:,}", name]
            for model in models:
                row += cells(functools.partial(run, model), model.layers[0].self_attn)
            yield row


def decode(token: Callable[..., Any], cache: Any, model: Any) -> None:
    token(model, cache=cache)
    cache.crop(-1)


class AttentionAlone(nn.Module):
    """In the place of a decoder layer."""

    def __init__(self, attention: nn.Module) -> None:
        super().__init__()
        self.self_attn = attention

    def forward(self, hidden: torch.Tensor, **others: Any) -> torch.Tensor:
        return self.self_attn(hidden, **others)[0]


def training(lengths: list[int]) -> Iterator[list[str]]:
    """In the dense warm-up, only the indexer learns."""
    model = build(DEEPSEEK).train()
    model.layers[0], model.norm = AttentionAlone(model.layers[0].self_attn), nn.Identity()
    yield ["Tokens", "No loss, ms", "GiB", "Sparse stage, ms", "GiB", "Dense warm-up, ms", "GiB"]
    for tokens in lengths:
        row = [f"{tokens:,}"]
        for stage in (None, "sparse", "dense"):
            enable_dsa(model, train_indexer=stage).requires_grad_(stage != "dense")
            model.layers[0].self_attn.indexer.requires_grad_()
            row += both_passes(model, tokens, frozen=stage == "dense")
        yield row


@torch.enable_grad()
def both_passes(model: Any, tokens: int, frozen: bool) -> list[str]:
    """The ms, and the peak GiB of everything: the weights, the input and their gradients too."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    hidden = torch.randn(1, tokens, model.config.hidden_size, device="cuda", dtype=model.dtype)
    grad = None if frozen else torch.randn_like(hidden)
    times: list[float] = []
    while len(times) < 2 or (len(times) < 8 and sum(times[1:]) < 500):
        torch.cuda.reset_peak_memory_stats()
        start.record()
        output = model(inputs_embeds=hidden.detach().requires_grad_(not frozen), use_cache=False)
        roots = [(output.last_hidden_state, grad), (output.get("indexer_loss"), None)]
        roots = [(x, of_x) for x, of_x in roots if x is not None and x.requires_grad]
        torch.autograd.backward(*zip(*roots, strict=True))
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
        del output, roots
        model.zero_grad()
    peak = torch.cuda.max_memory_allocated() / 2**30
    return [f"{statistics.median(times[1:]):.4g}", f"{peak:.2f}"]


def v4(lengths: list[int], layers: Iterable[str] = V4_LAYERS) -> Iterator[list[str]]:
    yield ["Layer", "Tokens", "Pass", "Stock, ms", "GiB", "`enable_dsa`, ms", "GiB"]
    for layer in layers:
        stock = build(DeepseekV4Config(**ONE_LAYER, **FEW_EXPERTS, **V4_LAYERS[layer], hc_mult=1))
        stock.layers[0] = V4AttentionAlone(stock.layers[0].self_attn)
        stock.hc_head = stock.norm = nn.Identity()
        models = stock, enable_dsa(copy.deepcopy(stock))
        for tokens in lengths:
            prefill = prompt(stock, tokens)
            runs = {
                "prefill": prefill,
                "decoding step": functools.partial(
                    prompt(stock, 1), cache=prefill(models[1]).cache
                ),
                "both": functools.partial(prefill, backward=True),
            }
            for name, run in runs.items():
                row = [layer, f"{tokens:,}", name]
                for model in models:
                    row += cells(functools.partial(run, model), model.layers[0])
                yield row


class V4AttentionAlone(AttentionAlone):
    """With `backward`, the input is also the result's gradient."""

    def forward(
        self, hidden: torch.Tensor, cache: Any = None, backward: bool = False, **others: Any
    ) -> torch.Tensor:
        x = hidden[:, :, 0].detach().requires_grad_(backward)
        with torch.set_grad_enabled(backward):
            out = super().forward(x, cache=None if backward else cache, **others)
        if backward:
            torch.autograd.grad(out, [x, *self.parameters()], x, allow_unused=True)
        return hidden


class Passes(nn.Module):
    """In the place of a layer's attention, which gives a pair, or of its MLP."""

    def __init__(self, pair: bool) -> None:
        super().__init__()
        self.pair = pair

    def forward(self, hidden_states: torch.Tensor, **_: Any) -> Any:
        return (hidden_states, None) if self.pair else hidden_states


def mhc(lengths: list[int]) -> Iterator[list[str]]:
    """What a layer of DeepSeek-V4 does beside its attention and its MLP."""
    yield ["C", "Tokens", "Passes", "Stock, ms", "GiB", "`enable_mhc`, ms", "GiB"]
    for width in (4096, 7168):
        stock = build(DeepseekV4Config(**ONE_LAYER, **FEW_EXPERTS, hidden_size=width)).layers[0]
        stock.self_attn, stock.mlp = Passes(pair=True), Passes(pair=False)
        layers = [BothPasses(stock), BothPasses(enable_mhc(copy.deepcopy(stock)))]
        for tokens, backward in itertools.product(lengths, (False, True)):
            streams, grad = torch.randn(2, 1, tokens, 4, width, device="cuda", dtype=torch.bfloat16)
            row = [f"{width:,}", f"{tokens:,}", "both" if backward else "forward"]
            for layer in layers:
                row += cells(functools.partial(layer, streams, grad if backward else None), layer)
            yield row


class BothPasses(nn.Module):
    """Runs a layer, and its backward pass too if there is a `grad`."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, streams: torch.Tensor, grad: torch.Tensor | None) -> None:
        with torch.set_grad_enabled(grad is not None):
            leaves = [streams.detach().requires_grad_(), *self.parameters()]
            out = self.layer(leaves[0])
            if grad is not None:
                torch.autograd.grad(out, leaves, grad)


class Density(TorchFunctionMode):
    def __init__(self, threshold: float) -> None:
        super().__init__()
        self.threshold, self.share = threshold, 1.0

    def __torch_function__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.cann_ops_tilelang.xattention_prefill.default:
            self.share = density(xattn_estimate(*args[:2], threshold=self.threshold)[1])
        return op(*args, **kwargs or {})


def llama(lengths: list[int], thresholds: list[float]) -> Iterator[list[str]]:
    stock = build(LLAMA_8B)
    models = {"stock": (stock, 1.0)} | {
        f"threshold {share:g}": (enable_xattention(copy.deepcopy(stock), threshold=share), share)
        for share in thresholds
    }
    yield ["Tokens", "Attention", "Density", "Attention, ms", "GiB", "Layer, ms", "GiB"]
    for tokens in lengths:
        prefill = prompt(stock, tokens)
        for name, (model, threshold) in models.items():
            run, layer = functools.partial(prefill, model), model.layers[0]
            with Density(threshold) as kept:
                run()
            times = *cells(run, layer.self_attn), *cells(run, layer)
            yield [f"{tokens:,}", name, f"{kept.share:.0%}", *times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, nargs="+", default=[8192, 32_768, 131_072])
    parser.add_argument("--threshold", type=float, nargs="+", default=[0.9, 0.2])
    parser.add_argument("--training", action="store_true", help="time both passes of DeepSeek's")
    parser.add_argument("--mhc", action="store_true", help="time DeepSeek-V4's mHC")
    parser.add_argument("--v4", action="store_true", help="time DeepSeek-V4's attention")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs an NVIDIA GPU")

    torch.set_grad_enabled(False)
    tables = {training: options.training, mhc: options.mhc, v4: options.v4}
    chosen = [table(options.tokens) for table, is_chosen in tables.items() if is_chosen]
    for table in chosen or [deepseek(options.tokens), llama(options.tokens, options.threshold)]:
        for index, row in enumerate(table):
            print(f"| {' | '.join(row)} |" + f"\n{'|---' * len(row)}|" * (index == 0), flush=True)
        print()


if __name__ == "__main__":
    main()
