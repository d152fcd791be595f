"""A run's results as rows of text, for the terminal and for the report alike."""

from collections.abc import Mapping
from typing import Any

from pmam_plugin.corpus.splits import FURTHER_TEST, TEST_SPLITS

HEADLINES = ("event_map", "file_map", "psds1", "psds2", "collar_f1", "intersection_f1", "segment_f1", "mpauc")
TextRows = list[list[str]]  # the first row is the header


def number(value: float | None, digits: int) -> str:
    """A dash stands for a figure that does not exist."""
    return "-" if value is None else f"{value:.{digits}f}"


def metrics_by_test(results: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """A run's metrics for each test split and post-processor, under a label that names both."""
    splits = [name for name in results if name in TEST_SPLITS or name.startswith(FURTHER_TEST)]
    return {f"{split}, {method}": metrics for split in splits for method, metrics in results[split].items()}


def metrics_table(by_label: Mapping[str, Mapping[str, Any]]) -> TextRows:
    """The headline metrics that any of the rows has, and how many clips they cover."""
    columns = [name for name in HEADLINES if any(name in metrics for metrics in by_label.values())]
    rows = [["", *columns, "clips"]]
    for label, metrics in by_label.items():
        cells = (number(metrics.get(name), 4) for name in columns)
        rows.append([label, *cells, "{scored} of {listed}".format_map(metrics["coverage"])])
    return rows


def class_table(assessment: Mapping[str, Any]) -> TextRows:
    """A row for each class. The columns for training labels are there if there were any of their kind."""
    by_class = assessment["by_class"]
    counts = {"training_events": "training events", "training_tags": "tags"}
    counts = {key: title for key, title in counts.items() if any(row[key] for row in by_class.values())}
    counts["events"] = f"{assessment['split']} events"
    if all("detected" in row for row in by_class.values()):  # a stored run may lack it
        counts["detected"] = "detected"
    figures = {"ap": "AP", "precision": "precision", "recall": "recall", "threshold": "threshold"}
    return [["class", *counts.values(), *figures.values(), "verdict"]] + [
        [
            name,
            *(str(row[key]) for key in counts),
            *(number(row[key], 3 if key == "threshold" else 2) for key in figures),
            row["verdict"],
        ]
        for name, row in by_class.items()
    ]


def confusion_table(assessment: Mapping[str, Any], limit: int = 20) -> TextRows:
    """The commonest pairs of a class that was detected and another that was really there."""
    pairs = [
        (count, detected, true_label)
        for detected, causes in assessment["confusions"].items()
        for true_label, count in causes.items()
    ]
    rows = [["detected as", "labelled as", "times", "of its false alarms"]]
    for count, detected, true_label in sorted(pairs, key=lambda pair: -pair[0])[:limit]:
        share = count / assessment["by_class"][detected]["false_alarms"]
        rows.append([detected, true_label, str(count), f"{share:.0%}"])
    return rows


def remarks(results: Mapping[str, Any]) -> list[str]:
    """The verdicts on a run, and whatever else a reader of its scores must know."""
    lines = list(results.get("assessment", {}).get("verdicts", ()))
    if any(metrics.get("psds1") == 0 < metrics.get("event_map", 0) for metrics in metrics_by_test(results).values()):
        lines.append("PSDS1 subtracts the spread between classes and stops at 0. Go by event mAP here.")
    for split, overlap in results.get("heard", {}).items():
        if overlap.get("left_out"):
            lines.append(f"{split}: {len(overlap['left_out'])} clips are not scored, as the model was trained on them.")
        if overlap.get("pretrained_on"):
            lines.append(
                f"{split}: the model was trained on {len(overlap['pretrained_on'])} of the clips, without their labels."
            )
    return lines
