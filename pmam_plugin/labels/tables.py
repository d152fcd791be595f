"""Delimited text as people and spreadsheets save it."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pmam_plugin.errors import Faults, InputError, some_of
from pmam_plugin.files import read_text, replacing
from pmam_plugin.labels.columns import match_columns, read_heading

HEADER_WITHIN_LINES = 20
LONGEST_HEADER = 100_000  # characters
DELIMITERS = "\t,;"
NO_VALUE = {"", "na", "nan", "n/a", "#n/a", "<na>", "null"}
CLOCK_TIME = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]?\d(?:[.,]\d+)?)")

FORMULA_SIGNS = ("=", "+", "-", "@")
PLAIN_NAME = re.compile(r"-[\w./ -]*")  # with these characters a formula can call nothing
ARITHMETIC = re.compile(r"(?:[-/ ]++[A-Za-z]{0,3}+[\d.]*+)++")  # numbers and references to cells


def as_text(name: str) -> str:
    """Keep a spreadsheet from running a name as a formula. `from_text` undoes it.

    A plain name that begins with a hyphen, as some of DESED's do, stays as it is, since other programs look for it.
    """
    if PLAIN_NAME.fullmatch(name) and not ARITHMETIC.fullmatch(name):
        return name
    return f"'{name}" if name.lstrip("'").startswith(FORMULA_SIGNS) else name


def from_text(cell: str) -> str:
    """A name without the apostrophe that kept it text."""
    return cell.removeprefix("'") if cell.lstrip("'").startswith(FORMULA_SIGNS) else cell


def parse_number(text: str) -> float | None:
    """A finite number, with a decimal point or a decimal comma."""
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


@dataclass(frozen=True)
class Row:
    """One row's cells, by our names for their columns."""

    path: Path
    line: int | None
    cells: dict[str, str]
    in_milliseconds: frozenset[str] = frozenset()
    """The columns whose headers say so."""

    @property
    def place(self) -> str:
        """The file and the line, for messages."""
        return f"{self.path}, line {self.line}" if self.line else str(self.path)

    def error(self, cause: str) -> InputError:
        """An error that blames this row."""
        return InputError(f"{self.place}: {cause}")

    def has(self, column: str) -> bool:
        """Whether there is such a cell, and it is not empty or a word for no value, such as `NA`."""
        return self.cells.get(column, "").casefold() not in NO_VALUE

    def number(self, column: str) -> float:
        """A cell that must be a number."""
        value = parse_number(self.cells[column])
        if value is None:
            raise self.error(f"{column} is '{self.cells[column]}', which is not a number.")
        return value

    def seconds(self, column: str) -> float:
        """A cell that must be a number, hh:mm:ss or mm:ss."""
        if clock := CLOCK_TIME.fullmatch(self.cells[column]):
            hours, minutes, seconds = (float(part.replace(",", ".")) for part in clock.groups("0"))
            return 3600 * hours + 60 * minutes + seconds
        return self.number(column) / (1000 if column in self.in_milliseconds else 1)


def split_unquoted(line: str) -> list[str]:
    """A line from Raven or Audacity, which quote nothing. A spreadsheet's quotes around a whole cell are taken off."""
    cells = (cell.strip() for cell in line.split("\t"))
    return [cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*"', cell) else cell for cell in cells]


@dataclass(frozen=True)
class Table:
    """A table whose header has been found."""

    path: Path
    header: list[str]
    """The cells as they are written."""
    columns: dict[str, int]
    """The position of each column that was asked for and is there."""
    delimiter: str
    header_line: int
    """Counted from 1."""
    body: list[str]
    """The lines after the header."""

    @cached_property
    def is_from_raven(self) -> bool:
        """Whether it is a selection table."""
        return {"selection", "begintime"} <= {read_heading(cell).key for cell in self.header}

    def rows(self, faults: Faults) -> Iterator[Row]:
        """The rows that are not blank. Those that cannot be split into cells go to `faults`."""
        milliseconds = frozenset(
            column for column, at in self.columns.items() if read_heading(self.header[at]).in_milliseconds
        )
        for line, cells in self.numbered_cells(faults):
            row = Row(self.path, line, {column: cells[at] for column, at in self.columns.items()}, milliseconds)
            if any(row.cells.values()):
                yield row

    def numbered_cells(self, faults: Faults) -> Iterator[tuple[int, list[str]]]:
        """Each row's line number, and a cell for every column."""
        width = len(self.header)
        for line, raw in self._split_lines(faults):
            cells = [from_text(cell.strip()) for cell in raw] + [""] * (width - len(raw))
            if any(cells[width:]):
                cause = f"has more cells than the header. A cell that holds {self.delimiter!r} needs quotes."
                faults.add(InputError(f"{self.path}, line {line}: {cause}"))
            elif any("\n" in cell and cell.count(self.delimiter) >= width - 1 for cell in cells):
                faults.add(InputError(f"{self.path}, line {line}: broken quoting (one cell holds whole rows)."))
            elif cells[:width] != self.header:  # tables that were joined repeat it
                yield line, cells[:width]

    def _split_lines(self, faults: Faults) -> Iterator[tuple[int, list[str]]]:
        if self.is_from_raven and self.delimiter == "\t":
            yield from enumerate(map(split_unquoted, self.body), self.header_line + 1)
            return
        reader = csv.reader(self.body, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        while reader.line_num < len(self.body):
            line = self.header_line + reader.line_num + 1
            try:
                yield line, next(reader)
            except csv.Error as error:
                faults.add(InputError(f"{self.path}, line {line}: broken quoting ({error})."))


def read_lines(path: Path) -> list[str]:
    """A text file's lines, with their ends."""
    return io.StringIO(read_text(path)).readlines()


def find_table(
    path: Path,
    lines: list[str],
    required: Sequence[str],
    optional: Sequence[str] = (),
    named: Mapping[str, str] | None = None,
) -> Table | None:
    """As `open_table`, for lines that are already read. None if no header has the required columns."""
    best = None
    for number, line in enumerate(lines[:HEADER_WITHIN_LINES], 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[:LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True), [])
            header = [from_text(cell.strip()) for cell in cells]
            found = match_columns(header, [*required, *optional], named or {})
            if found.keys() >= set(required) and (best is None or len(found) > len(best.columns)):
                _refuse_doubtful_columns(f"{path}, line {number}", header, found)
                columns = {column: positions[0] for column, positions in found.items()}
                best = Table(path, header, columns, delimiter, number, lines[number:])
        if best and len(best.header) > 1:  # a single word may be a title
            break
    return best


def headerless_table(path: Path, lines: list[str], columns: dict[str, int]) -> Table:
    """A table with no header, whose columns have those positions. Its first row shows the delimiter."""
    first = next(filter(None, map(str.strip, lines)), "")
    for delimiter in "\t;, ":
        width = len(next(csv.reader([first[:LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True)))
        if width > max(columns.values()):
            return Table(path, [f"column {number + 1}" for number in range(width)], columns, delimiter, 0, lines)
    raise InputError(f"{path}: has no column {max(columns.values()) + 1}. It begins {first[:100]!r}.")


def _refuse_doubtful_columns(place: str, header: list[str], found: Mapping[str, list[int]]) -> None:
    for column, positions in found.items():
        if len(positions) > 1:
            candidates = some_of(f"'{header[at]}'" for at in positions)
            raise InputError(f"{place}: more than one column could be '{column}': {candidates}. {naming_hint(column)}")


def naming_hint(column: str) -> str:
    """How to say which column is which."""
    return f"Rename a column, or name it: `pmam init --column {column}=HEADER`, or `columns` in a data file."


def open_table(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), named: Mapping[str, str] | None = None
) -> Table:
    """Find the header, below any title, and its delimiter.

    Args:
        path: The file.
        required: Our names for the columns that it must have.
        optional: For those that it may have.
        named: Headers that the user gave for some of them.
    """
    lines = read_lines(path)
    table = find_table(path, lines, required, optional, named)
    if table is None:
        first = next(filter(None, map(str.strip, lines)), "")
        raise InputError(f"{path}: found no header with the columns {', '.join(required)}. It begins {first[:100]!r}.")
    return table


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[Row]:
    """The rows that are not blank, with their cells by column name."""
    faults = Faults()
    rows = list(open_table(path, required, optional).rows(faults))
    faults.raise_any()
    return rows


def write_table(
    path: Path, header: Sequence[str] | None, rows: Iterable[Sequence[object]], delimiter: str = "\t"
) -> None:
    """Write a table whole or not at all, so that its text stays text in a spreadsheet."""
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        if header:
            writer.writerow(map(as_text, header))
        for row in rows:
            writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in row)
