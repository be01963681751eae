"""The columns that a task asks for, and finding them by name in a header or a record."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from t5x_lite import files
from t5x_lite.errors import UserError

# Where it stands, and one value a column: None if the column is absent.
Row = tuple[str, list[Any]]
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Column:
    names: tuple[str, ...]  # Any of these. A number from 1 counts columns in a file with no header.
    setting: str  # The config key that names another.
    required: bool = True

    def name_in(self, header: Sequence[str]) -> str | None:
        return next((name for name in map(fold, self.names) if name in header), None)


def fold(name: Any) -> str:
    """A header or label as it is compared: without case or surrounding space."""
    return files.clean(str(name)).casefold()


def locate(where: str, columns: Sequence[Column], header: Sequence[str]) -> list[int | None]:
    """Each column's place among the folded names of `header`."""
    names = [column.name_in(header) for column in columns]
    for column, name in zip(columns, names, strict=True):
        if name is None and column.required:
            found = ", ".join(repr(name[:40]) for name in header[:20])
            raise UserError(
                f"{where}: no column {' or '.join(map(repr, column.names))} among {found}.\n"
                f"Name it with {column.setting}. If there is no header, give every column's "
                "number, from 1."
            )
        if header.count(name) > 1:
            raise UserError(f"{where}: two columns are named {name!r}. Rename one.")
    return [None if name is None else header.index(name) for name in names]


def _text(where: str, name: str, value: Any) -> str | None:
    if value is None or value != value:  # pandas writes NaN for a missing value.
        return None
    if isinstance(value, dict | list):
        raise UserError(f"{where}: {name!r} must be text or a number.")
    if len(text := str(value)) > files.MAX_LINE:
        raise UserError(f"{where}: {name!r} is longer than {files.MAX_LINE:,} characters.")
    if _SURROGATE.search(text):
        raise UserError(f"{where}: {name!r} is not valid Unicode text.")
    return files.clean(text)


def pick(where: str, record: Mapping[str, Any], columns: Sequence[Column]) -> Row:
    """The columns of a record. Those one level down, as in `{"translation": {...}}`, count."""
    cells = [(fold(name), value) for name, value in record.items()]
    outer = dict(cells)
    for inner in (value for value in record.values() if isinstance(value, dict)):
        cells += [(fold(name), value) for name, value in inner.items() if fold(name) not in outer]
    places = locate(where, columns, [name for name, _ in cells])
    return where, [None if at is None else _text(where, *cells[at]) for at in places]
