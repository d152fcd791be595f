"""`pmam compare`: the tables, and the files that hold them."""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.metrics.bootstrap import RESAMPLES
from pmam_plugin.files import fingerprint, write_text
from pmam_plugin.labels.tables import write_table
from pmam_plugin.report import figures
from pmam_plugin.report.pages import embedded, write_page
from pmam_plugin.report.result_rows import TextRows, number
from pmam_plugin.report.systems import RATES, System, load_systems

METRIC_NAMES = {
    "event_map": "Event mAP",
    "psds1": "PSDS1",
    "psds2": "PSDS2",
    "mpauc": "mpAUC",
    "ranking": "PSDS1 + mpAUC",
}
METHOD_NAMES = {"median": "median", "sebb": "cSEBB"}
SIGNATURE = b'content="pmam compare"'
LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "*": "{*}",
}


class Compared(NamedTuple):
    """What `compare` has for the terminal."""

    summary: TextRows
    differences: list[TextRows]  # one for each metric that has intervals
    notes: list[str]


def compare(
    paths: Sequence[str | Path],
    out: str | Path,
    reference: str | Path | None = None,
    durations: str | Path | None = None,
    *,
    dcase: bool = False,
    split: str = "test",
) -> Compared:
    """Write the page `out`, with a CSV and a LaTeX file beside it.

    Args:
        paths: runs, the stock trainer's `version_N` folders, or folders of scores.
        out: ends in .html.
        reference: strong labels, if none of the folders names its own.
        durations: the clips' durations, for `reference`.
        dcase: leave out clips without events, as the challenge does.
        split: `test`, or one of the runs' further test sets.
    """
    out = Path(out)
    _check_free(out)
    labels, seconds = (Path(path) if path else None for path in (reference, durations))
    systems, truth, notes = load_systems(list(map(Path, paths)), labels, seconds, dcase=dcase, split=split)
    found = {method for system in systems for run in system.runs for method in run.methods}
    methods = {method: METHOD_NAMES.get(method, method) for method in sorted(found)}
    scores = {
        f"{name} {title}": _scores(systems, method, metric)
        for metric, name in METRIC_NAMES.items()
        for method, title in methods.items()
    }
    summary = _table(systems, scores | _costs(systems))
    differences = {name: _differences(systems, methods, metric) for metric, name in METRIC_NAMES.items()}
    differences = {name: rows for name, rows in differences.items() if len(rows) > 1}
    by_class = {
        f"{name}, {title}": _by_class(systems, method, metric, truth.classes)
        for metric, name in (("ap", "AP"), ("psds1", "PSDS1"))
        for method, title in methods.items()
    }
    write_page(
        out,
        "comparison.html",
        clips=len(truth.events),
        resamples=RESAMPLES,
        notes=notes,
        scores={
            title: _table(systems, {name: scores[f"{name} {title}"] for name in METRIC_NAMES.values()})
            for title in methods.values()
        },
        has_maestro=any(system.estimates(method, "mpauc") for system in systems for method in methods),
        costs=_table(systems, _costs(systems)),
        differences=differences,
        curves=embedded(figures.psd_roc(RATES, {title: _curves(systems, method) for method, title in methods.items()})),
        by_class=by_class,
        settings=_settings(systems),
        runs=[["Run", "System"], *([str(run.folder.path), system.name] for system in systems for run in system.runs)],
    )
    _write_csv(out.with_suffix(".csv"), systems, list(methods))
    write_text(out.with_suffix(".tex"), _latex(summary))
    return Compared(summary, list(differences.values()), notes)


def _check_free(out: Path) -> None:
    if out.suffix not in (".html", ".htm"):
        raise InputError(f"{out}: the page's name must end in .html.")
    is_ours = out.is_file() and SIGNATURE in out.read_bytes()
    taken = [path for path in (out, out.with_suffix(".csv"), out.with_suffix(".tex")) if path.exists()]
    if taken and not is_ours:
        raise InputError(f"{taken[0]}: is there already, and is not from an earlier comparison. Choose another --out.")


class _Spread(NamedTuple):
    """Over a system's runs. There is no mean of none, and no standard deviation of one."""

    mean: float | None
    deviation: float | None

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "_Spread":
        known = [value for value in values if value is not None]
        return cls(float(np.mean(known)) if known else None, float(np.std(known, ddof=1)) if len(known) > 1 else None)

    def text(self, digits: int) -> str:
        return number(self.mean, digits) + ("" if self.deviation is None else f" ± {self.deviation:.{digits}f}")


def _score(system: System, method: str, metric: str) -> _Spread:
    return _Spread.of(estimate.value for estimate in system.estimates(method, metric))


def _minutes(system: System) -> _Spread:
    return _Spread.of(run.training_minutes for run in system.runs)


def _scores(systems: Sequence[System], method: str, metric: str) -> list[str]:
    return [_score(system, method, metric).text(3) for system in systems]


def _costs(systems: Sequence[System]) -> dict[str, list[str]]:
    columns = {}
    for title, key, unit in (("Parameters (M)", "parameters", 1e6), ("MACs (G)", "macs", 1e9)):
        sizes = (system.runs[0].folder.results.get(key) for system in systems)
        columns[title] = [number(size and size / unit, 2) for size in sizes]
    return columns | {"Training (min)": [_minutes(system).text(1) for system in systems]}


def _table(systems: Sequence[System], columns: dict[str, list[str]]) -> TextRows:
    """A row for each system. A column with no figure in it is left out."""
    columns = {title: cells for title, cells in columns.items() if set(cells) != {"-"}}
    return [["System", "Runs", *columns]] + [
        [system.name, str(len(system.runs)), *(cells[row] for cells in columns.values())]
        for row, system in enumerate(systems)
    ]


def _differences(systems: Sequence[System], methods: dict[str, str], metric: str) -> TextRows:
    """A row for each pair of systems that has an interval."""
    rows = [
        [f"{first.name} minus {second.name}", *(_interval(first, second, method, metric) for method in methods)]
        for first, second in itertools.combinations(systems, 2)
    ]
    header = [f"{METRIC_NAMES[metric]} (95 % interval)", *methods.values()]
    return [header, *(row for row in rows if set(row[1:]) != {"-"})]


def _interval(first: System, second: System, method: str, metric: str) -> str:
    ours, theirs = first.mean(method, metric), second.mean(method, metric)
    if not (ours and theirs) or ours.resampled is None or theirs.resampled is None:
        return "-"
    low, high = np.nanpercentile(ours.resampled - theirs.resampled, [2.5, 97.5])
    return f"{ours.value - theirs.value:+.3f} ({low:+.3f} to {high:+.3f})"


def _curves(systems: Sequence[System], method: str) -> dict[str, np.ndarray]:
    return {
        system.name: np.mean([measured.curve for measured in system.measured(method)], 0)
        for system in systems
        if system.measured(method)
    }


def _by_class(systems: Sequence[System], method: str, metric: str, classes: Sequence[str]) -> TextRows:
    by_system = [[measured.by_class[metric] for measured in system.measured(method)] for system in systems]
    return [["Class", *(system.name for system in systems)]] + [
        [name, *(_Spread.of(by_class[name] for by_class in runs).text(2) for runs in by_system)] for name in classes
    ]


def _settings(systems: Sequence[System]) -> TextRows:
    known = {system.name: settings for system in systems if (settings := system.runs[0].folder.settings())}
    keys = dict.fromkeys(key for settings in known.values() for key in settings)
    rows = ([key, *(_shown(settings[key]) if key in settings else "-" for settings in known.values())] for key in keys)
    return [["Setting", *known], *(row for row in rows if len(set(row[1:])) > 1)]


def _shown(value: object) -> str:
    if isinstance(value, dict) and value:
        return f"{len(value)} classes ({fingerprint(value)[:4]})"
    return json.dumps(value, ensure_ascii=False).strip('"')


def _write_csv(path: Path, systems: Sequence[System], methods: Sequence[str]) -> None:
    """Plain numbers, one row for each system and post-processor."""
    rows = []
    for system, method in itertools.product(systems, methods):
        if system.measured(method):
            row: dict[str, object] = {"system": system.name, "postprocessing": method}
            row["runs"] = len(system.measured(method))
            for metric in METRIC_NAMES:
                row[metric], row[f"{metric}_std"] = _score(system, method, metric)
            row |= {key: system.runs[0].folder.results.get(key) for key in ("parameters", "macs")}
            row["training_minutes"] = _minutes(system).mean
            rows.append(row)
    write_table(path, list(rows[0]), [list(row.values()) for row in rows], ",")


def _latex(table: TextRows) -> str:
    def escaped(cell: str) -> str:
        return re.sub(r"[\\~^±<>\[*&%$#_{}]", lambda sign: LATEX.get(sign[0], "\\" + sign[0]), cell)

    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in table)
    start = r"\begin{tabular}{l" + "r" * (len(table[0]) - 1) + "}"
    return "\n".join([start, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])
