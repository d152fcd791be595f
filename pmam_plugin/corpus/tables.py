"""Delimited text as people and spreadsheets save it."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pmam_plugin.errors import InputError
from pmam_plugin.files import read_text, replacing

HEADER_WITHIN_LINES = 20
FORMULA_SIGNS = ("=", "+", "-", "@")
COLUMN_ALIASES = {
    alias: name
    for name, aliases in {
        "filename": "file file_name recording audio_file begin_file",
        "onset": "start begin start_time begin_time onset_time",
        "offset": "end stop end_time offset_time",
        "event_label": "event_labels label labels class classes tags annotation species",
    }.items()
    for alias in aliases.split()
}
SECONDS = re.compile(
    r"^(onset|offset|start|begin|end|stop|duration)(_time)?_?([(\[](s|sec|seconds)[)\]]|_s|_sec|_seconds)$"
)

OTHER_TIMES = re.compile(r"(onset|start|begin|from)(?![a-z])")  # read as tags, such a table would lose its times


@dataclass(frozen=True)
class Row:
    path: Path
    line: int | None
    cells: dict[str, str]

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {cause}" if self.line else f"{self.path}: {cause}")

    def number(self, column: str) -> float:
        text = self.cells[column]
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(f"{column} is '{text}', which is not a number.")
        return value


def as_text(name: str) -> str:
    """Keep a spreadsheet from running a name as a formula. `from_text` undoes it."""
    return f"'{name}" if name.lstrip("'").startswith(FORMULA_SIGNS) else name


def from_text(cell: str) -> str:
    return cell.removeprefix("'") if cell.lstrip("'").startswith(FORMULA_SIGNS) else cell


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Iterator[Row]:
    """The rows that are not blank, with their cells by column name."""
    lines = io.StringIO(read_text(path)).readlines()
    skipped, delimiter, header = _find_header(path, lines, required)
    wanted = [name for name in (*required, *optional) if name in header]
    for name in wanted:
        if header.count(name) > 1:
            raise InputError(f"{path}, line {skipped}: more than one column could be '{name}'.")
    if "onset" not in header and (others := list(filter(OTHER_TIMES.match, header))) and "event_label" in wanted:
        raise InputError(
            f"{path}, line {skipped}: '{others[0]}' looks like a time. Times need onset and offset, in seconds."
        )
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for raw in reader:
            cells = [from_text(cell.strip()) for cell in raw] + [""] * (len(header) - len(raw))
            row = Row(path, skipped + reader.line_num, {name: cells[header.index(name)] for name in wanted})
            if any(cells[len(header) :]):
                raise row.error(f"has more cells than the header. A cell that holds {delimiter!r} needs quotes.")
            if any(row.cells.values()):
                yield row
    except csv.Error as error:
        raise InputError(f"{path}, line {skipped + reader.line_num}: broken quoting ({error}).") from error


def _find_header(path: Path, lines: list[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines[:HEADER_WITHIN_LINES], 1):
        for delimiter in "\t,;":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            names = [SECONDS.sub(r"\1\2", "_".join(cell.casefold().split())) for cell in cells]
            header = [name if COLUMN_ALIASES.get(name) in names else COLUMN_ALIASES.get(name, name) for name in names]
            if set(required) <= set(header):
                return number, delimiter, header
    raise InputError(f"{path}: found no header with the columns {', '.join(required)}.")


def write_table(
    path: Path, header: Sequence[str] | None, rows: Iterable[Sequence[object]], delimiter: str = "\t"
) -> None:
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        for row in (header, *rows) if header else rows:
            writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in row)
