"""Named columns out of TSV, CSV and JSON Lines files, as people and spreadsheets save them."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from t5x_lite import files
from t5x_lite.errors import UserError

Row = tuple[
    str, list[Any]
]  # Where it stands, and one value a column; None if the column is absent.
_HEADER_WITHIN = 20  # lines
csv.field_size_limit(files.MAX_LINE)


@dataclass(frozen=True)
class Column:
    names: tuple[str, ...]  # Any of these. A number from 1 counts columns in a file with no header.
    setting: str  # The config key that names another.
    required: bool = True


def fold(name: Any) -> str:
    """A header or label as it is compared: without case or surrounding space."""
    return files.clean(str(name)).casefold()


def _locate(column: Column, header: Sequence[str]) -> str | None:
    return next((fold(name) for name in column.names if fold(name) in header), None)


def _missing(where: str, columns: Sequence[Column], header: Sequence[str]) -> UserError:
    column = next(c for c in columns if c.required and _locate(c, header) is None)
    found = ", ".join(repr(name[:40]) for name in header[:20])
    return UserError(
        f"{where}: no column {' or '.join(map(repr, column.names))} among {found}.\n"
        f"Name it with {column.setting}, or give its number, from 1, if there is no header."
    )


def pick(where: str, record: Mapping[str, Any], columns: Sequence[Column]) -> Row:
    """The columns of a record. Those one level down, as in `{"translation": {...}}`, count."""
    inner = [item for value in record.values() if isinstance(value, dict) for item in value.items()]
    cells = {fold(name): value for name, value in [*inner, *record.items()]}
    header = list(cells)
    names = [_locate(column, header) for column in columns]
    if any(name is None and c.required for name, c in zip(names, columns, strict=True)):
        raise _missing(where, columns, header)
    values = [None if name is None else cells[name] for name in names]
    for name, value in zip(names, values, strict=True):
        if isinstance(value, dict | list):
            raise UserError(f"{where}: {name!r} must be text or a number.")
        if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
            raise UserError(f"{where}: {name!r} holds half of a surrogate pair.")
    return where, [None if value is None else files.clean(str(value)) for value in values]


def _json_lines(
    file: str, columns: Sequence[Column], encoding: str, counts: Counter[str]
) -> Iterator[Row]:
    for number, line in enumerate(files.read_lines(file, encoding), 1):
        if not line:
            counts["skipped: empty row"] += 1
            continue
        where = f"{file}, line {number}"
        record = files.parse_json(line, where)
        if not isinstance(record, dict):
            raise UserError(f"{where}: each line must be a JSON object.")
        yield pick(where, record, columns)


def _split(
    file: str, lines: Iterable[str], delimiter: str, first: int
) -> Iterator[tuple[int, list[str]]]:
    """Cells by line number. Tab-separated files have no quoting, unless they are named .csv."""
    if delimiter == "\t" and suffix(file) != "csv":
        yield from enumerate((line.split("\t") for line in lines), first)
        return
    # The csv module would end a row at a stray \r. NUL cannot occur: the decoder refuses it.
    text = (line.rstrip(" ").replace("\r", "\0") + "\n" for line in lines)
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = first
    try:
        for cells in reader:
            yield number, [cell.replace("\0", "\r") for cell in cells]
            number = first + reader.line_num
    except csv.Error as error:
        raise UserError(f"{file}, line {number}: malformed quoting ({error}).") from None


def _cells(file: str, line: str, delimiter: str) -> list[str]:
    try:
        return [fold(cell) for cell in next(_split(file, [line], delimiter, 1))[1]]
    except UserError:
        return []


def _layout(
    file: str, head: list[str], columns: Sequence[Column], headerless: Sequence[str]
) -> tuple[int, str, list[str]]:
    """How many lines come before the rows, the delimiter, and the columns' names."""
    delimiters = ",;\t" if suffix(file) == "csv" else "\t,;"
    filled = [(at, line) for at, line in enumerate(head) if line.strip(" \t,;")]
    by_number = all(c.names[0].isdigit() for c in columns if c.required)
    found = []
    for (at, line), delimiter in itertools.product([] if by_number else filled, delimiters):
        header = _cells(file, line, delimiter)
        present = [_locate(column, header) is not None for column in columns]
        if all(seen or not c.required for seen, c in zip(present, columns, strict=True)):
            found.append((-sum(present), at, len(header) == 1, delimiter, header))
    if found:  # The first line that names the most columns.
        _, at, _, delimiter, header = min(found, key=lambda option: option[:3])
        if twice := [c for c in columns if header.count(_locate(c, header) or "\0") > 1]:
            raise UserError(f"{file}, line {at + 1}: two columns are named {twice[0].names[0]!r}.")
        return at + 1, delimiter, header
    at, line = filled[0]
    rest = [line for _, line in filled[1:]] or [line]
    delimiter = next(
        (d for d in delimiters if 2 * sum(len(_cells(file, x, d)) > 1 for x in rest) > len(rest)),
        delimiters[0],
    )
    cells = _cells(file, line, delimiter)
    header = [str(number + 1) for number in range(len(cells))]
    if not by_number:
        header = list(headerless) if len(cells) == len(headerless) else cells
    if any(c.required and _locate(c, header) is None for c in columns):
        raise _missing(f"{file}, line {at + 1}", columns, header)
    return at, delimiter, header


def suffix(file: str) -> str:
    return file.lower().removesuffix(".gz").rpartition(".")[2]


def read(
    file: str,
    columns: Sequence[Column],
    encoding: str,
    counts: Counter[str],
    headerless: Sequence[str] = (),
) -> Iterator[Row]:
    """A table's rows. `headerless` names the columns of a file that has just those, no header."""
    if suffix(file) in ("jsonl", "json", "ndjson"):
        yield from _json_lines(file, columns, encoding, counts)
        return
    lines = files.read_raw_lines(file, encoding)
    head = list(itertools.islice(lines, _HEADER_WITHIN))
    if not any(line.strip(" \t,;") for line in head):
        raise UserError(f"{file}: no table in the first {_HEADER_WITHIN} lines.")
    skip, delimiter, header = _layout(file, head, columns, headerless)
    if skip > 1:
        counts["skipped: above the header"] += skip - 1
    names = [_locate(column, header) for column in columns]
    places = [None if name is None else header.index(name) for name in names]
    width = max(at for at, name in enumerate(header) if name) + 1
    for number, cells in _split(file, itertools.chain(head[skip:], lines), delimiter, skip + 1):
        where = f"{file}, line {number}"
        if not any(cell.strip() for cell in cells):
            counts["skipped: empty row"] += 1
        elif len(cells) < width or any(cell.strip() for cell in cells[width:]):
            raise UserError(
                f"{where}: {len(cells)} cell(s) separated by {delimiter!r}, but the table has "
                f"{width} column(s)."
            )
        else:
            yield where, [None if at is None else files.clean(cells[at]) for at in places]
