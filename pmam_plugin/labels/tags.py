"""Tables of tags: which classes a recording has, with no times."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pmam_plugin.labels.class_names import ClassNames
from pmam_plugin.labels.columns import read_heading
from pmam_plugin.labels.tables import Row, Table, write_table

PLURAL_HEADERS = {"eventlabels", "labels", "classes", "tags"}
MOST_COMMAS_IN_A_NAME = 5


class TagReader:
    """Splits a table's cells into tags, where a comma may part two classes or belong to the name of one.

    A cell with a semicolon is split there alone. In other cells a comma parts classes, unless it is inside a name that
    is known already, or the table gives one class a cell and has these words only together, as "Crow, American".
    """

    def __init__(self, table: Table, rows: Sequence[Row], names: ClassNames) -> None:
        self.names = names
        cells = {row.cells["event_label"] for row in rows}
        header = read_heading(table.header[table.columns["event_label"]]).key
        lists_with_semicolons = any(";" in cell for cell in cells)
        self._lists_with_commas = header in PLURAL_HEADERS and not lists_with_semicolons
        self._whole_names = {part for cell in cells if ";" in cell for part in _parts(cell, ";")}
        self._cells_with_part = Counter(part for cell in cells for part in set(_parts(cell, ",")))

    def labels(self, row: Row) -> list[str]:
        """The tags in one row, as they are written."""
        cell = row.cells["event_label"]
        if self.names.recognises(cell):
            return [cell]
        if not row.has("event_label"):
            return []
        if ";" in cell:
            return _parts(cell, ";")
        return [cell] if self._is_one_name(cell) else self._split_at_commas(cell)

    def _is_one_name(self, cell: str) -> bool:
        if cell in self._whole_names:
            return True
        parts = _parts(cell, ",")
        if self._lists_with_commas or cell != ", ".join(parts) or any(map(self.names.recognises, parts)):
            return False
        return all(self._cells_with_part[part] == 1 for part in parts)

    def _split_at_commas(self, cell: str) -> list[str]:
        """Parts stay together where they make a known name."""
        parts = cell.split(",")
        labels = []
        while parts:
            longest_first = range(min(len(parts), MOST_COMMAS_IN_A_NAME + 1), 1, -1)
            count = next((count for count in longest_first if self.names.recognises(",".join(parts[:count]))), 1)
            labels.append(",".join(parts[:count]).strip())
            del parts[:count]
        return [label for label in labels if label]


def _parts(cell: str, separator: str) -> list[str]:
    return [part.strip() for part in cell.split(separator) if part.strip()]


def write_weak(path: Path, tags: Mapping[str, Iterable[str]]) -> None:
    """Write DESED's weak format. Where a class has a comma in its name, each of that row's ends in a semicolon."""
    rows = []
    for filename, classes in tags.items():
        listed = sorted(classes)
        has_commas = any("," in name for name in listed)
        rows.append((filename, "".join(f"{name};" for name in listed) if has_commas else ",".join(listed)))
    write_table(path, ("filename", "event_labels"), rows)
