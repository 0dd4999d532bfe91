"""The matmuls that `traffic` is asked about: by name, or in a CSV file."""

import contextlib
import csv
import io
import itertools
import operator
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from cann_ops_tilelang._errors import UserError

COLUMNS = ("batch", "m", "n", "k")
EXAMPLE = "b32_m8192_n4096_k7168"

_DIGITS = r"\d{1,20}"
_NAME = re.compile("_".join(f"{column[0]}({_DIGITS})" for column in COLUMNS), re.IGNORECASE)
_TOTAL = re.compile(r"\b(total[es]?|subtotal|sum|summe|summary)\b|合计|总计|汇总", re.IGNORECASE)
# Two cells, such as 4 and 096, that an unquoted thousands mark made of one number.
_CUT_NUMBER = re.compile(r"[1-9]\d{0,2},0\d\d(\.0+)?")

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


def from_file(path: Path, settings: Mapping[str, int]) -> tuple[list[Case], list[str]]:
    """The cases, and notes on what was ignored. A setting's column must agree with the setting."""
    # Only the header and the sizes are read, so a note in another encoding does no harm.
    text = path.read_text("utf-8-sig", errors="replace")
    delimiter, header, rows = _find_header(path, text)
    places = {name: header.index(name) for name in (*COLUMNS, *settings) if name in header}
    if repeated := [name for name in places if header.count(name) > 1]:
        raise UserError(f"{path} has more than one column named {repeated[0]}")

    cases: list[Case] = []
    notes: list[str] = []
    filled: set[int] = set()
    sums = (0,) * len(COLUMNS)
    for line, row in rows:
        source = f"{path}, line {line}"
        if not any(row) or _names(row) == header:
            continue
        cells = {name: row[place] if place < len(row) else "" for name, place in places.items()}
        if not any(cells.values()):
            notes.append(f"{source}: ignored, as it has no sizes")
            continue
        _check_alignment(source, row, len(header), places.values(), delimiter)
        sizes = _sizes(source, cells, settings, _THOUSANDS[delimiter])
        labelled = any(map(_TOTAL.search, row))
        if labelled and sizes == sums:
            notes.append(f"{source}: ignored, as the total of the cases above")
            continue
        if labelled or (sizes == sums and len(cases) > 1):
            notes.append(f"{source}: planned as a case, though it may be a total")
        cases.append(Case(sizes, source))
        sums = tuple(map(operator.add, sums, sizes))
        filled.update(place for place, cell in enumerate(row) if cell)
    if not cases:
        raise UserError(f"{path} has no cases under its header")

    if ignored := sorted(filled - set(places.values())):
        names = [repr(header[i][:40]) if header[i] else f"number {i + 1}" for i in ignored]
        notes.insert(0, f"{path}: ignored the column{'s' * (len(names) > 1)} {', '.join(names)}")
    return cases, notes


def _check_alignment(
    source: str, row: list[str], width: int, places: Collection[int], delimiter: str
) -> None:
    """An unquoted delimiter inside a cell moves every later cell into the wrong column."""
    for second, pair in enumerate(map(",".join, itertools.pairwise(row)), start=1):
        is_read = second in places or second - 1 in places
        if delimiter == "," and is_read and _CUT_NUMBER.fullmatch(pair):
            raise UserError(
                f"{source}: {pair} has an unquoted thousands mark, which makes two cells of it; "
                f'write {pair.replace(",", "")} or "{pair}"'
            )
    if len(row) > width and any(row[max(places) + 1 :]):
        raise UserError(
            f"{source}: {len(row)} cells, but the header has {width}; "
            f"is there an unquoted {delimiter!r} inside a number or a note?"
        )


def _sizes(
    source: str, cells: Mapping[str, str], settings: Mapping[str, int], thousands: str | None
) -> tuple[int, ...]:
    values = {
        name: _whole_number(f"{source}: {name}", cell, thousands)
        for name, cell in cells.items()
        if cell or name in COLUMNS
    }
    for name, value in settings.items():
        if values.get(name, value) != value:
            raise UserError(
                f"{source}: {name} is {values[name]}, but this run's is {value}; "
                "flags set it, for all cases at once"
            )
    return tuple(values[name] for name in COLUMNS)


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
