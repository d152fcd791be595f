"""Score files in sed_scores_eval's format: a table for each clip, with its times and a column for each class."""

import csv
import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from pmam_plugin.audio.finding import find_files
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.scores import TIME_DECIMALS, Scores
from pmam_plugin.labels.class_names import class_key
from pmam_plugin.labels.columns import read_heading
from pmam_plugin.labels.tables import HEADER_WITHIN_LINES, Table, as_text, find_table

SUFFIXES = (".tsv", ".csv", ".txt")  # of a folder's files, those with the first suffix that any has are read
_LAYOUT = "needs the columns onset and offset, one for each class, and at least one row"


def write_scores(path: Path, scores: Scores, *, append: bool = False) -> None:
    """With nine digits, fp32 scores read back as the same numbers, so the files give the reported figures."""
    path.parent.mkdir(parents=True, exist_ok=True)
    digits = "\t%.9g" if scores.values.dtype == np.float32 else "\t%r"
    row = "%r\t%r" + digits * len(scores.classes) + "\n"
    cells = np.column_stack([scores.boundaries[:-1], scores.boundaries[1:], scores.values])
    with path.open("a" if append else "w", encoding="utf-8", newline="") as file:
        if not append:
            header = ["onset", "offset", *map(as_text, scores.classes)]
            csv.writer(file, delimiter="\t", lineterminator="\n").writerow(header)
        for numbers in cells.tolist():  # a row at a time, so that the threads that score can run in between
            file.write(row % tuple(numbers))


def write_score_folder(folder: Path, scores: Mapping[str, Scores]) -> None:
    """A file CLIP.tsv for each clip."""
    for clip, clip_scores in scores.items():
        write_scores(folder / f"{clip}.tsv", clip_scores)


def read_scores(path: str | Path) -> Scores:
    """One clip's scores. The times' columns are found as a label table's are, and a column with no name is ignored."""
    try:
        table = _find_header(Path(path))
        cells = _read_cells(table)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text. Save it again as UTF-8.") from error
    except ValueError as error:
        raise InputError(f"{path}: not a table of numbers ({str(error).strip()}).") from error
    if not len(cells):
        raise InputError(f"{path}: {_LAYOUT}.")
    columns = _class_columns(table)
    if cells.shape[1] <= max(*columns, *table.columns.values()) or not np.isnan(cells[:, len(table.header) :]).all():
        raise InputError(f"{path}: its rows have {cells.shape[1]} cells, and its header has {len(table.header)}.")
    onsets, offsets = (
        cells[:, column] / (1000 if read_heading(table.header[column]).in_milliseconds else 1)
        for column in (table.columns["onset"], table.columns["offset"])
    )
    values = cells[:, columns]
    boundaries = np.append(onsets, offsets[-1]).round(TIME_DECIMALS)
    faults = {
        "has a cell that is empty or not finite": ~(np.isfinite(values).all(1) & np.isfinite(onsets + offsets)),
        "starts before 0": boundaries[:-1] < 0,
        "does not end where the next row starts": np.abs(offsets - boundaries[1:]) > 1e-4,
        "does not end after it starts": np.diff(boundaries) <= 0,
    }
    for cause, rows in faults.items():
        if rows.any():
            raise InputError(f"{path}, line {table.header_line + rows.argmax() + 1}: {cause}.")
    return Scores(boundaries, values, tuple(table.header[column] for column in columns))


def _find_header(path: Path) -> Table:
    """Only the first lines are read here, as a score file may be far larger than any table of labels."""
    with path.open(encoding="utf-8-sig") as file:
        table = find_table(path, list(itertools.islice(file, 2 * HEADER_WITHIN_LINES)), ["onset", "offset"])
    if table is None:
        raise InputError(f"{path}: {_LAYOUT}.")
    return table


def _read_cells(table: Table) -> np.ndarray:
    import pandas as pd  # here, so that `predict` starts without it

    decimal_comma = table.delimiter != "," and any("," in line for line in table.body)
    try:
        cells = pd.read_csv(
            table.path,
            sep=table.delimiter,
            decimal="," if decimal_comma else ".",
            header=None,
            skiprows=table.header_line,
            encoding="utf-8-sig",
            dtype=float,
            float_precision="round_trip",
        ).to_numpy()
    except pd.errors.EmptyDataError:
        return np.zeros((0, 0))
    return cells[~np.isnan(cells).all(1)]  # spreadsheets leave rows of empty cells


def _class_columns(table: Table) -> list[int]:
    columns = [
        column
        for column, name in enumerate(table.header)
        if name and not name.startswith("Unnamed: ") and column not in table.columns.values()
    ]
    if not columns:
        raise InputError(f"{table.path}: {_LAYOUT}.")
    name, count = Counter(table.header[column] for column in columns).most_common(1)[0]
    if count > 1:
        raise InputError(f"{table.path}: has {count} columns for the class '{name}'.")
    return columns


def read_score_folder(folder: str | Path) -> dict[str, Scores]:
    """Scores by the files' names. Classes are matched by name, so their order and letter case may differ."""
    folder = Path(folder)
    paths = next(filter(None, (find_files(folder, {suffix}) for suffix in SUFFIXES)), None)
    if not paths:
        raise InputError(f"{folder}: holds no score files (CLIP.tsv).")
    scores = {}
    spellings: dict[str, str] = {}
    for path in paths:
        found = read_scores(path)
        keys = list(map(class_key(found.classes), found.classes))
        spellings = spellings or dict(zip(keys, found.classes, strict=True))
        if differing := spellings.keys() ^ keys:
            raise InputError(f"{path}: its classes differ from those of {paths[0].name} in {sorted(differing)}.")
        clip = path.relative_to(folder).with_suffix("").as_posix()
        scores[clip] = replace(found, classes=tuple(spellings[key] for key in keys))
    return scores
