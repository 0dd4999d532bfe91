"""Plans as a table for people, and as CSV or JSON for programs."""

import csv
import io
import json
from collections.abc import Mapping, Sequence

from cann_ops_tilelang.cli.traffic.cases import COLUMNS, Case
from cann_ops_tilelang.traffic import ASCEND_950PR, MatmulPlan

Results = Sequence[tuple[Case, MatmulPlan]]
Settings = Mapping[str, int]

_SPLIT_FIELDS = ("operand", "parts", "gm_bytes", "l2_bytes", "load_seconds")


def as_table(results: Results, settings: Settings) -> str:
    rows = [_cells(case, plan) for case, plan in results]
    columns = []
    for heading in rows[0]:
        cells = [heading, *(row[heading] for row in rows)]
        align = str.ljust if heading in ("case", "scene", "bound") else str.rjust
        width = max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    title = (
        "{chip} with {cube_cores} cube cores, {element_bytes}-byte elements, "
        "{tile_m} x {tile_n} tiles. Times are estimates."
    ).format(chip=ASCEND_950PR.name, **settings)
    lines = [title, *("  ".join(line).rstrip() for line in zip(*columns, strict=True))]
    if advice := [f"{case.name}: {text}" for case, plan in results if (text := _advice(plan))]:
        lines += ["", *advice]
    return "\n".join(lines) + "\n"


def as_csv(results: Results, settings: Settings) -> str:
    records = [_record(case, plan, settings) for case, plan in results]
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def as_json(results: Results, settings: Settings) -> str:
    return json.dumps([_record(case, plan, settings) for case, plan in results], indent=2) + "\n"


FORMATS = {"table": as_table, "csv": as_csv, "json": as_json}


def _record(case: Case, plan: MatmulPlan, settings: Settings) -> dict[str, object]:
    return {
        "case": case.name,
        **dict(zip(COLUMNS, case.sizes, strict=True)),
        **settings,
        "scene": plan.scene,
        "group_m": plan.group[0],
        "group_n": plan.group[1],
        "reads_a": plan.reads[0],
        "reads_b": plan.reads[1],
        "input_bytes": plan.input_bytes,
        "gm_bytes": plan.gm_bytes,
        "l2_bytes": plan.l2_bytes,
        "load_seconds": plan.load_seconds,
        "cube_seconds": plan.cube_seconds,
        "bound": plan.bound,
        "split_is_better": _advice(plan) is not None,
        **{
            f"split_{field}": plan.split_resident and getattr(plan.split_resident, field)
            for field in _SPLIT_FIELDS
        },
    }


def _cells(case: Case, plan: MatmulPlan) -> dict[str, str]:
    return {
        "case": case.name,
        "scene": plan.scene,
        "group": "{} x {}".format(*plan.group),
        "GM MB": _figure(plan.gm_bytes / 1e6),
        "GM/inputs": f"{plan.gm_bytes / plan.input_bytes:,.2f}",
        "L2 MB": _figure(plan.l2_bytes / 1e6),
        "loads ms": _figure(plan.load_seconds * 1e3),
        "cube ms": _figure(plan.cube_seconds * 1e3),
        "bound": plan.bound,
    }


def _advice(plan: MatmulPlan) -> str | None:
    split = plan.split_resident
    if split is None or split.gm_bytes >= plan.gm_bytes:
        return None
    streamed = "B" if split.operand == "A" else "A"
    return (
        f"split_resident is better.\n  Keep {split.operand} in L2 in {split.parts:,} parts and "
        f"stream {streamed} past each: GM {_figure(split.gm_bytes / 1e6)} MB "
        f"({split.gm_bytes / plan.input_bytes:,.2f} times the inputs), "
        f"loads {_figure(split.load_seconds * 1e3)} ms."
    )


def _figure(value: float) -> str:
    """Three digits at least, so that a small case does not read as 0."""
    return f"{value:,.0f}" if value >= 99.95 or value == 0 else f"{value:#.3g}"
