"""Tables and progress bars for the terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm

COLUMN_GAP = 3


def text_table(rows: Sequence[Sequence[object]]) -> str:
    """Lay out rows of equal length, with the first column aligned to the left and the others to the right."""
    cells = [[str(cell) for cell in row] for row in rows]
    name_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = []
    for name, *values in cells:
        aligned = (value.rjust(width + COLUMN_GAP) for value, width in zip(values, widths, strict=True))
        lines.append(name.ljust(name_width) + "".join(aligned))
    return "\n".join(lines)


def progress(items: Iterable[Any] | None, label: str, *, shown: bool = True, **options: Any) -> tqdm:
    """A bar that appears after a second and then clears itself. A log file gets none."""
    return tqdm(items, label, disable=None if shown else True, leave=False, delay=1, dynamic_ncols=True, **options)
