"""`pmam compare`: the tables, and the files that hold them."""

import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pmam_plugin.corpus.tables import write_table
from pmam_plugin.errors import InputError
from pmam_plugin.files import fingerprint, write_text
from pmam_plugin.report import figures
from pmam_plugin.report.pages import embedded, write_page
from pmam_plugin.report.systems import RATES, System, load_systems

Table = list[list[str]]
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


def compare(
    paths: Sequence[Path],
    out: Path,
    reference: Path | None = None,
    durations: Path | None = None,
    *,
    dcase: bool = False,
) -> tuple[Table, Table]:
    """Write the page `out`, with a CSV and a LaTeX file beside it. Returns the summary and the differences."""
    if out.suffix not in (".html", ".htm"):
        raise InputError(f"{out}: the page's name must end in .html.")
    files = [out, out.with_suffix(".csv"), out.with_suffix(".tex")]
    if not (out.is_file() and SIGNATURE in out.read_bytes()):
        for taken in filter(Path.exists, files):
            raise InputError(f"{taken}: is there already, and is not from an earlier comparison. Choose another --out.")
    systems, truth = load_systems(paths, reference, durations, dcase=dcase)
    found = {method for system in systems for run in system.runs for method in run.methods}
    methods = {method: METHOD_NAMES.get(method, method) for method in sorted(found)}
    summary, differences = _summary(systems, methods), _differences(systems, methods)
    curves = {
        title: {s.name: np.mean([m.curve for m in s.measured(method)], 0) for s in systems if s.measured(method)}
        for method, title in methods.items()
    }
    write_page(
        out,
        "comparison.html",
        clips=len(truth.events),
        resamples=len(next(iter(systems[0].runs[0].methods.values())).resampled.psds1),
        summary=summary,
        differences=differences,
        curves=embedded(figures.psd_roc(RATES, curves)),
        by_class={title: _by_class(systems, method, truth.classes) for method, title in methods.items()},
        settings=_settings(systems),
        runs=[["Run", "System"], *([str(run.path), system.name] for system in systems for run in system.runs)],
    )
    _write_csv(files[1], systems, list(methods))
    write_text(files[2], _latex(summary))
    return summary, differences


def _mean_and_spread(values: Sequence[float | None], digits: int = 3) -> str:
    known = [value for value in values if value is not None]
    spread = f" ± {np.std(known, ddof=1):.{digits}f}" if len(known) > 1 else ""
    return f"{np.mean(known):.{digits}f}{spread}" if known else "-"


def _summary(systems: Sequence[System], methods: dict[str, str]) -> Table:
    columns = [(metric, method) for metric in ("event_map", "psds1", "psds2") for method in methods]
    titles = [f"{metric.upper()} {methods[method]}" for metric, method in columns]
    rows = [["System", "Runs", *titles, "Parameters (M)", "MACs (G)", "Training (min)"]]
    for system in systems:
        scores = [_mean_and_spread([getattr(m, metric) for m in system.measured(method)]) for metric, method in columns]
        facts = system.runs[0].results
        sizes = [
            f"{facts[name] / unit:.2f}" if name in facts else "-" for name, unit in (("parameters", 1e6), ("macs", 1e9))
        ]
        minutes = _mean_and_spread([run.training_minutes for run in system.runs], 1)
        rows.append([system.name, str(len(system.runs)), *scores, *sizes, minutes])
    return rows


def _differences(systems: Sequence[System], methods: dict[str, str]) -> Table:
    def interval(first: System, second: System, method: str) -> str:
        if not (first.measured(method) and second.measured(method)):
            return "-"
        ours, theirs = (
            [np.append(m.psds1, m.resampled.psds1) for m in system.measured(method)] for system in (first, second)
        )
        difference = np.mean(ours, 0) - np.mean(theirs, 0)
        low, high = np.percentile(difference[1:], [2.5, 97.5])
        return f"{difference[0]:+.3f} ({low:+.3f} to {high:+.3f})"

    return [["PSDS1 (95 % interval)", *methods.values()]] + [
        [f"{first.name} minus {second.name}", *(interval(first, second, method) for method in methods)]
        for first, second in itertools.combinations(systems, 2)
    ]


def _by_class(systems: Sequence[System], method: str, classes: Sequence[str]) -> Table:
    return [["Class", *(system.name for system in systems)]] + [
        [name, *(_mean_and_spread([m.by_class[name] for m in system.measured(method)], 2) for system in systems)]
        for name in classes
    ]


def _settings(systems: Sequence[System]) -> Table:
    known = {system.name: system.runs[0].settings for system in systems if system.runs[0].settings}

    def shown(value: object) -> str:
        return (
            f"{len(value)} classes ({fingerprint(value)[:4]})"
            if isinstance(value, dict) and value
            else json.dumps(value, ensure_ascii=False).strip('"')
        )

    keys = dict.fromkeys(key for settings in known.values() for key in settings)
    rows = ([key, *(shown(settings[key]) if key in settings else "-" for settings in known.values())] for key in keys)
    return [["Setting", *known], *(row for row in rows if len(set(row[1:])) > 1)]


def _write_csv(path: Path, systems: Sequence[System], methods: Sequence[str]) -> None:
    """Plain numbers, one row for each system and post-processor."""
    header = [
        "system",
        "postprocessing",
        "runs",
        "psds1",
        "psds1_std",
        "psds2",
        "psds2_std",
        "parameters",
        "macs",
        "training_minutes",
    ]
    rows = []
    for system, method in itertools.product(systems, methods):
        if values := [(measured.psds1, measured.psds2) for measured in system.measured(method)]:
            scores = [
                x
                for column in zip(*values, strict=True)
                for x in (np.mean(column), np.std(column, ddof=1) if len(column) > 1 else None)
            ]
            minutes = [run.training_minutes for run in system.runs if run.training_minutes is not None]
            facts = system.runs[0].results
            rows.append(
                [
                    system.name,
                    method,
                    len(values),
                    *scores,
                    facts.get("parameters"),
                    facts.get("macs"),
                    np.mean(minutes) if minutes else None,
                ]
            )
    write_table(path, header, rows, ",")


def _latex(table: Table) -> str:
    def escaped(cell: str) -> str:
        return re.sub(r"[\\~^±<>\[*&%$#_{}]", lambda sign: LATEX.get(sign[0], "\\" + sign[0]), cell)

    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in table)
    start = r"\begin{tabular}{l" + "r" * (len(table[0]) - 1) + "}"
    return "\n".join([start, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])
