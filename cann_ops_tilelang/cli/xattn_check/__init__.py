"""Check that XAttention's one-call and three-stage estimates give saved tensors the same mask."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from cann_ops_tilelang import xattn_estimate
from cann_ops_tilelang._errors import UserError, is_out_of_memory
from cann_ops_tilelang._torch import devices
from cann_ops_tilelang.attention.xattention import agreement
from cann_ops_tilelang.attention.xattention.agreement import Comparison
from cann_ops_tilelang.cli._files import check_destinations, load_dictionary, save_figure
from cann_ops_tilelang.cli._messages import one_line, print_error
from cann_ops_tilelang.cli.xattn_check.layer import Layer, read_layer

# Of the largest sum. Sums that were saved in a narrower dtype may be off by its epsilon instead.
_SUMS_TOLERANCE = 1e-4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="a torch.save dictionary of query, key, stride and threshold, or of Q and K",
    )
    parser.add_argument(
        "--chunk-size", type=int, metavar="N", help="in tokens; default: the file's, or 4096"
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="also fail if a saved density, mask or attn_sums differs",
    )
    parser.add_argument(
        "--device",
        choices=("cuda", "cpu"),
        help="default: a GPU if there is one, but the CPU for float32 tensors",
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw the masks, as .png, .svg or .pdf"
    )


def run(options: argparse.Namespace) -> int:
    check_destinations(dict.fromkeys(options.files, "FILE"), options.plot)
    device = devices.pick(options.device) if options.device else None
    passed, pictures = 0, []
    for path in options.files:
        try:
            passes, masks = _check(path, device, options.chunk_size, options.strict)
        except Exception as error:
            if options.traceback or (complaint := _complaint(path, error)) is None:
                raise
            print_error(complaint)
        else:
            passed += passes
            shares = {name: mask.float().mean((0, 1)).cpu() for name, mask in masks.items()}
            pictures.append((_printable(path), shares))
    if len(options.files) > 1:
        print(f"{passed} of {len(options.files)} files pass")
    if options.plot and pictures:
        from cann_ops_tilelang.cli.xattn_check import plot

        save_figure(options.plot, plot.draw(pictures))
    return int(passed < len(options.files))


def _complaint(path: Path, error: Exception) -> str | None:
    """None if the file is not the cause, so that the next would fail too."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, (TypeError, ValueError)):
        return f"{path}: {one_line(error)}"
    if isinstance(error, torch.OutOfMemoryError):
        return f"{path}: out of GPU memory; try a smaller --chunk-size, or --device cpu"
    if is_out_of_memory(error):
        return f"{path}: out of memory; try a smaller --chunk-size"
    return None


def _check(
    path: Path, device: torch.device | None, chunk_size: int | None, strict: bool
) -> tuple[bool, dict[str, Tensor]]:
    """Prints a file's report. Returns whether it passes, and its masks by name."""
    layer = read_layer(load_dictionary(path), chunk_size)
    if device is None:
        on_gpu = torch.cuda.is_available() and layer.q.dtype != torch.float32
        device = torch.device("cuda" if on_gpu else "cpu")
    inputs = layer.q.to(device), layer.k.to(device), layer.block_size, layer.stride
    sums, mask = xattn_estimate(*inputs, threshold=layer.threshold)
    _, staged = agreement.estimate_in_stages(*inputs, layer.threshold, layer.chunk_size)
    sums, mask, staged = sums.cpu(), mask.cpu(), staged.cpu()
    forms = Comparison.of(mask, staged)
    distances = list(_distances(layer, sums, mask))

    if not forms.agrees:
        verdict = "FAIL: the two forms disagree"
    elif strict and (differing := [name for name, _, close in distances if not close]):
        verdict = f"FAIL: the two forms agree, but not with the saved {' and '.join(differing)}"
    else:
        verdict = "PASS: the two forms agree"
    lines = {
        "Device": devices.name(device),
        "Input": f"Q {list(layer.q.shape)} and K {list(layer.k.shape)}, {layer.q.dtype}",
        "Settings": _settings(layer),
        "Density": "{:.6f} in one call, {:.6f} in three stages".format(*forms.densities),
        "Differing": _differing(forms),
        **{f"Saved {name}": distance for name, distance, _ in distances},
        "Result": verdict,
    }
    print(_printable(path) + ("" if layer.layer_id is None else f" (layer {layer.layer_id!r})"))
    for label, text in lines.items():
        print(f"  {label + ':':<17}{text}", flush=True)

    masks = {
        "one call": mask,
        "three stages": staged,
        f"{forms.differing:,} differ": mask != staged,
    }
    if (saved := _cropped(layer.mask, mask)) is not None:
        masks["saved"] = saved != 0
    return verdict.startswith("PASS"), masks


def _distances(layer: Layer, sums: Tensor, mask: Tensor) -> Iterator[tuple[str, str, bool]]:
    """For each saved result: its key, its distance from the one call's, and whether it is close."""
    if layer.density is not None:
        gap = abs(layer.density - agreement.density(mask))
        yield "density", f"{layer.density:.6f}, off by {gap:.1e}", gap < agreement.MAX_DENSITY_GAP
    for name, given in (("mask", layer.mask), ("attn_sums", layer.sums)):
        if given is None:
            continue
        if (saved := _cropped(given, mask)) is None:
            yield name, f"its shape is {list(given.shape)}, not {list(mask.shape)}", False
        elif name == "mask":
            masks = Comparison.of(mask, saved != 0)
            yield (
                name,
                f"{_differing(masks)} differ; density {masks.densities[1]:.6f}",
                masks.agrees,
            )
        else:
            gap = float((saved.to(sums.dtype) - sums).abs().max() / sums.max())
            rounding = torch.finfo(saved.dtype).eps if saved.is_floating_point() else 0
            close = gap <= max(_SUMS_TOLERANCE, rounding)
            yield name, f"off by up to {gap:.1e} of the largest sum", close


def _cropped(saved: Tensor | None, ours: Tensor) -> Tensor | None:
    """Without the padding to whole chunks that the original leaves; None if it cannot be ours."""
    if saved is None or saved.dim() != 4:
        return None
    saved = saved[:, :, : ours.shape[2], : ours.shape[3]]
    return saved if saved.shape == ours.shape else None


def _settings(layer: Layer) -> str:
    per_head = isinstance(layer.threshold, list)
    threshold = "a threshold for each head" if per_head else f"threshold {layer.threshold:g}"
    return (
        f"blocks of {layer.block_size}, stride {layer.stride}, {threshold}, "
        f"chunks of {layer.chunk_size:,}"
    )


def _differing(masks: Comparison) -> str:
    return (
        f"{masks.differing:,} of {masks.entries:,} entries ({masks.differing / masks.entries:.4%})"
    )


def _printable(path: Path) -> str:
    return str(path) if str(path).isprintable() else repr(str(path))
