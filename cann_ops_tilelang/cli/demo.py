"""Run the indexer, and compare its picks with the exact top-k."""

import argparse
import contextlib
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cann_ops_tilelang import hisa_indexer, hisa_recall
from cann_ops_tilelang._errors import UserError
from cann_ops_tilelang._torch import devices
from cann_ops_tilelang._torch.arguments import require_tensors
from cann_ops_tilelang._torch.fp8 import E4M3_MAX
from cann_ops_tilelang.attention.hisa import contract
from cann_ops_tilelang.attention.hisa.contract import DEFAULTS
from cann_ops_tilelang.cli._files import load_dictionary
from cann_ops_tilelang.testing import ascend_model

_TENSORS = ("q", "k", "k_scale", "weights", "cu_seqlen_ks", "cu_seqlen_ke")
_SETTINGS = ("k_block_size", "block_topk", "topk_tokens", "candidate_topk")
_MODEL = "ascend-model"
_SAMPLED_ROWS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=(*devices.KINDS, _MODEL),
        help=f"default: the best one present; {_MODEL} runs the Ascend kernels on the CPU",
    )
    parser.add_argument(
        "--input",
        type=Path,
        metavar="FILE",
        help=f"a torch.save dictionary of {', '.join(_TENSORS)}; default: synthetic input",
    )
    mode = parser.add_mutually_exclusive_group()
    for group, flag, default, meaning in (
        (parser, "--k-block-size", DEFAULTS.block_size, "keys in a block"),
        (parser, "--topk-tokens", DEFAULTS.topk_tokens, "tokens that a query keeps"),
        (mode, "--block-topk", DEFAULTS.block_topk, "blocks that a query keeps"),
        (mode, "--candidate-topk", None, "in place of blocks, keys that a query scores"),
    ):
        group.add_argument(
            flag, type=int, default=default, metavar="N", help=f"{meaning}; default: {default}"
        )


def run(options: argparse.Namespace) -> None:
    on_model = options.device == _MODEL
    device = devices.pick("cpu" if on_model else options.device)
    settings = {name: getattr(options, name) for name in _SETTINGS}
    if options.candidate_topk is None:
        keys, first_pass = 32_768, f"{options.block_topk:,} blocks of {options.k_block_size}"
    else:  # On so few keys, the usual number of candidates would leave every row exact.
        keys, first_pass = 131_072, f"{options.candidate_topk:,} candidates"
        settings["block_topk"] = None
    if options.input is None:
        rows = 64 if device.type == "cpu" else 2048
        source, inputs = "synthetic", _synthetic(rows, keys, planted=True)
    else:
        source, inputs = f"from {options.input}", _load(options.input)
    try:
        require_tensors(**inputs)
        contract.hisa_indexer(*inputs.values(), **settings)
    except (TypeError, ValueError) as error:
        raise UserError(error) from error

    (rows, heads, dim), k = inputs["q"].shape, inputs["k"]
    print(f"Device:  {'Ascend 950, modelled on the CPU' if on_model else devices.name(device)}")
    print(f"Input:   {rows:,} queries of {heads} x {dim}, on {len(k):,} keys, {source}")
    print(f"Keeps:   {first_pass}, then {options.topk_tokens:,} tokens")

    if on_model or device.type != "cpu":
        print("Waiting for the kernels to compile; later runs find them cached.", flush=True)
        _timed(inputs, device, on_model, settings)
    picks, seconds = _timed(inputs, device, on_model, settings)
    print(f"Time:    {seconds * 1e3:,.2f} ms" + " (of the model, not of a chip)" * on_model)
    if options.input is not None:
        print(f"Recall:  {_recall(inputs, picks)}")
        return
    print(f"Recall:  {_recall(inputs, picks)} on planted input, whose best keys lie together")
    inputs = _synthetic(rows, keys, planted=False)
    picks, _ = _timed(inputs, device, on_model, settings)
    print(f"         {_recall(inputs, picks)} on random input, whose best keys lie apart")
    print("A real model's recall depends on its keys: measure it with --input.")


def _recall(inputs: dict[str, Tensor], picks: Tensor) -> str:
    """Over evenly spaced rows, among those that see more keys than they keep."""
    if picks.device.type == "npu":  # it has no exact mode
        picks = picks.cpu()
    q, k, k_scale, weights, *windows = (tensor.to(picks.device) for tensor in inputs.values())
    start, end = (bound.long().clamp(0, len(k)) for bound in windows)
    topk = picks.shape[1]
    choosing = (end - start > topk).nonzero().flatten()
    if not len(choosing):
        return "100% (no query sees more keys than it keeps)"

    sample = torch.linspace(0, len(choosing) - 1, min(_SAMPLED_ROWS, len(choosing)))
    rows = choosing[sample.round().long()]
    q = q.view(torch.uint8)[rows].view(q.dtype)
    exact = hisa_indexer(
        q, k, k_scale, weights[rows], start[rows], end[rows], block_topk=None, topk_tokens=topk
    )
    return f"{hisa_recall(picks[rows], exact):.1%} of the exact top {topk:,}"


def _timed(
    inputs: dict[str, Tensor], device: torch.device, on_model: bool, settings: dict[str, Any]
) -> tuple[Tensor, float]:
    tensors = [tensor.to(device) for tensor in inputs.values()]
    with ascend_model() if on_model else contextlib.nullcontext():
        started = time.perf_counter()
        picks = hisa_indexer(*tensors, **settings)
        devices.synchronize(picks.device)
        return picks, time.perf_counter() - started


def _load(path: Path) -> dict[str, Tensor]:
    saved = load_dictionary(path)
    if missing := [name for name in _TENSORS if name not in saved]:
        raise UserError(f"{path} lacks {', '.join(missing)}; it must hold {', '.join(_TENSORS)}")
    return {name: saved[name] for name in _TENSORS}


def _synthetic(rows: int, keys: int, planted: bool) -> dict[str, Tensor]:
    """The last queries of a long text, as seeded noise.

    If `planted`, each query also cares for one topic, which some passages of the keys share.
    """
    heads, dim, topics, passages, passage_length = 64, 128, 4, 20, 100
    rng = torch.Generator().manual_seed(0)
    directions = torch.randn(topics, dim, generator=rng) * planted
    k = torch.randn(keys, dim, generator=rng)
    places = torch.randperm(keys // passage_length, generator=rng)[: topics * passages]
    for index, place in enumerate(places.tolist()):
        k[place * passage_length : (place + 1) * passage_length] += directions[index % topics]
    q = torch.randn(rows, heads, dim, generator=rng) + directions[torch.arange(rows) % topics, None]

    q_scale, k_scale = (x.abs().amax(-1) / E4M3_MAX for x in (q, k))
    ends = torch.arange(keys - rows + 1, keys + 1, dtype=torch.int32)
    return {
        "q": (q / q_scale[..., None]).to(torch.float8_e4m3fn),
        "k": (k / k_scale[:, None]).to(torch.float8_e4m3fn),
        "k_scale": k_scale,
        "weights": torch.rand(rows, heads, generator=rng) * q_scale,
        "cu_seqlen_ks": torch.zeros_like(ends),
        "cu_seqlen_ke": ends,
    }
