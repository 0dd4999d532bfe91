"""A report as a picture."""

from matplotlib.figure import Figure

from cann_ops_tilelang.bench.driver import Record, measurements


def formats() -> list[str]:
    return list(Figure().canvas.get_supported_filetypes())


def draw(report: Record) -> Figure:
    """One row for each case, and on it a dot for each implementation's median time."""
    records = report["cases"]
    results = [measurements(record) for record in records]
    names = list(dict.fromkeys(name for result in results for name in result))

    figure = Figure(figsize=(8, 1.5 + 0.5 * len(records)), layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(names):
        points = [
            (
                result[name]["latency_us"]["median"] / 1e3,
                row + 0.5 * ((index + 0.5) / len(names) - 0.5),
            )
            for row, result in enumerate(results)
            if result.get(name, {}).get("status") == "ok"
        ]
        axes.plot([ms for ms, _ in points], [row for _, row in points], "o", label=name)
        for ms, row in points:
            label = f"{ms:.3g}" if ms < 1000 else f"{ms:,.0f}"
            axes.annotate(label, (ms, row), (6, 0), textcoords="offset points", va="center", size=8)

    axes.set_yticks(range(len(records)), [record["name"] for record in records], parse_math=False)
    axes.set(xscale="log", xlabel="median time, ms", ylim=(len(records) - 0.5, -0.5))
    axes.set_title(report["environment"]["device"])
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.1)
    axes.grid(axis="x", alpha=0.3)
    for row in range(1, len(records), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    return figure
