"""Block masks as a picture."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure
from torch import Tensor

# A title, and for each panel the share of the heads in which each entry is set.
Row = tuple[str, Mapping[str, Tensor]]


def draw(rows: Sequence[Row]) -> Figure:
    columns = max(len(panels) for _, panels in rows)
    figure = Figure(figsize=(1 + 3 * columns, 3.4 * len(rows)), layout="constrained")
    strips = figure.subfigures(len(rows), squeeze=False).flat
    for strip, (title, panels) in zip(strips, rows, strict=True):
        strip.suptitle(title, parse_math=False)
        all_axes = strip.subplots(1, len(panels), sharey=True)
        for axes, (name, shares) in zip(all_axes, panels.items(), strict=True):
            image = axes.imshow(shares.numpy(), "Blues", vmin=0, vmax=1, aspect="auto")
            axes.set(title=name, xlabel="key block")
            axes.locator_params(integer=True, min_n_ticks=1)
        all_axes[0].set_ylabel("query block")
        strip.colorbar(image, ax=all_axes, label="share of heads")
    return figure
