"""The matmuls that `traffic` is asked about: by name, or in a CSV file."""

import contextlib
import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from cann_ops_tilelang._errors import UserError

COLUMNS = ("batch", "m", "n", "k")
EXAMPLE = "b32_m8192_n4096_k7168"

_DIGITS = r"\d{1,20}"
_NAME = re.compile("_".join(f"{column[0]}({_DIGITS})" for column in COLUMNS), re.IGNORECASE)
_TOTAL = re.compile("total|sum|合计|总计|汇总", re.IGNORECASE)

# Each delimiter, and the mark for thousands in the locales whose spreadsheets write it.
_THOUSANDS = {",": ",", ";": ".", "\t": None}

_Rows = Iterator[tuple[int, list[str]]]  # each with the line on which it starts


class Case(NamedTuple):
    sizes: tuple[int, ...]  # of COLUMNS
    source: str  # for messages

    @property
    def name(self) -> str:
        return "b{}_m{}_n{}_k{}".format(*self.sizes)


def from_name(name: str) -> Case:
    if match := _NAME.fullmatch(name.strip()):
        return Case(tuple(map(int, match.groups())), match[0])
    hint = "; a file goes after --cases" if name.lower().endswith(".csv") else ""
    raise UserError(f"CASE must be a name like {EXAMPLE}, got {name!r}{hint}")


def from_file(path: Path, settings: Mapping[str, int]) -> list[Case]:
    """Other columns are ignored, but one that is named after a setting must agree with it."""
    # Only the header and the sizes are read, so a note in another encoding does no harm.
    text = path.read_text("utf-8-sig", errors="replace")
    delimiter, header, rows = _find_header(path, text)
    places = {name: header.index(name) for name in (*COLUMNS, *settings) if name in header}
    if repeated := [name for name in places if header.count(name) > 1]:
        raise UserError(f"{path} has more than one column named {repeated[0]}")

    cases: list[Case] = []
    for line, row in rows:
        source = f"{path}, line {line}"
        cells = {name: row[place] if place < len(row) else "" for name, place in places.items()}
        if not any(cells.values()) or _names(row) == header:
            continue
        if len(row) > len(header) and any(row[max(places.values()) + 1 :]):
            raise UserError(
                f"{source}: {len(row)} cells, but the header has {len(header)}; "
                f"is there a {delimiter!r} inside a number or a note?"
            )
        values = {
            name: _whole_number(f"{source}: {name}", cell, _THOUSANDS[delimiter])
            for name, cell in cells.items()
            if cell or name in COLUMNS
        }
        for name, value in settings.items():
            if values.get(name, value) != value:
                raise UserError(
                    f"{source}: {name} is {values[name]}, but this run's is {value}; "
                    "flags set it, for all cases at once"
                )
        sizes = tuple(values[name] for name in COLUMNS)
        if not _is_total(row, sizes, cases):
            cases.append(Case(sizes, source))
    if not cases:
        raise UserError(f"{path} has no cases under its header")
    return cases


def _find_header(path: Path, text: str) -> tuple[str, list[str], _Rows]:
    """The delimiter, the first row that names every column, and the rows after it."""
    missing = list(COLUMNS)
    for delimiter in _THOUSANDS:
        stream = io.StringIO(text)
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        with contextlib.suppress(csv.Error):  # the wrong delimiter can make one huge cell
            for header in map(_names, reader):
                missing = min(missing, [name for name in COLUMNS if name not in header], key=len)
                if not missing:
                    return delimiter, header, _rows(path, stream, delimiter, reader.line_num + 1)
    if len(missing) < len(COLUMNS) - 1:
        cause = f"the nearest lacks {' and '.join(missing)}"
    else:
        cause = 'it must be saved as "CSV UTF-8", with commas, semicolons or tabs'
    raise UserError(f"{path} has no header with the columns {', '.join(COLUMNS)}: {cause}")


def _rows(path: Path, lines: Iterable[str], delimiter: str, first_line: int) -> _Rows:
    # Strict, or a quote that is never closed would swallow the cases after it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for row in reader:
            yield line, [cell.strip() for cell in row]
            line = first_line + reader.line_num
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: a quote is out of place ({error})") from error


def _names(row: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in row]


def _is_total(row: list[str], sizes: tuple[int, ...], above: list[Case]) -> bool:
    if not any(map(_TOTAL.search, row)):
        return False
    return sizes == tuple(map(sum, zip(*(case.sizes for case in above), strict=True)))


def _whole_number(what: str, cell: str, thousands: str | None) -> int:
    """Takes 8192.00, 8,192, 8 192 and 8.192E+03, but nothing that may stand for another number."""
    # One mark before three digits could be either kind. Zeros after a point, as in 32.000, are
    # also what a program prints for 32.
    doubtful = re.fullmatch(r"[1-9]\d{0,2}([.,])\d{3}", cell)
    if doubtful and (doubtful[1] != thousands or cell.endswith(".000")):
        raise UserError(
            f"{what} is {cell!r}, where {doubtful[1]!r} could mark thousands or decimals; "
            "write it in plain digits"
        )
    grouped = r"[1-9]\d{0,2}(?P<mark>[.,'\u2019\s])\d{3}(?:(?P=mark)\d{3}){0,5}"
    if match := re.fullmatch(rf"\+?({grouped}|{_DIGITS})(?:(?!(?P=mark))[.,]0+)?", cell):
        return int(re.sub(r"\D", "", match[1]))
    if re.fullmatch(rf"\d(?:[.,]{_DIGITS})?[eE]\+?\d\d?", cell):
        number = Decimal(cell.replace(",", "."))
        if int(number.as_tuple().exponent) > 0:  # a spreadsheet saves 131072 as it shows it
            raise UserError(f"{what} is {cell!r}, which may be rounded; write it in plain digits")
        if number == int(number):
            return int(number)
    raise UserError(f"{what} must be a positive whole number in plain digits, got {cell[:40]!r}")
