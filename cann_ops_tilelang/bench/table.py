"""A report as text."""

from cann_ops_tilelang.bench.driver import Record, measurements

_HEADINGS = ("case", "implementation", "µs", "p10", "p90", "event µs", "TFLOP/s", "GB/s", "MiB")
_TEXT_COLUMNS = 2


def table(report: Record) -> str:
    rows = [list(_HEADINGS)]
    for record in report["cases"]:
        for index, (name, result) in enumerate(measurements(record).items()):
            rows.append([record["name"] if index == 0 else "", name, *_figures(result)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(width) if column < _TEXT_COLUMNS else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
    environment = report["environment"]
    return "\n".join([f"{environment['device']}; timer: {environment['timer']}", *lines])


def _figures(result: Record) -> list[str]:
    if result["status"] != "ok":
        return [result["status"]] + [""] * (len(_HEADINGS) - _TEXT_COLUMNS - 1)
    latency, events, peak = result["latency_us"], result["event_us"], result["peak_bytes"]
    return [
        *(f"{latency[key]:,.1f}" for key in ("median", "p10", "p90")),
        f"{events['median']:,.1f}" if events else "-",
        *(f"{result[key]:,.{0 if result[key] >= 100 else 2}f}" for key in ("tflops", "gb_per_s")),
        "-" if peak is None else f"{peak / 2**20:,.0f}",
    ]
