"""Commands that detect events and score them."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pmam_plugin.corpus.text_table import text_table
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.report.result_rows import metrics_table


def predict(
    model: Annotated[Path, Argument(help="A run, or a model's folder.")],
    audio: Annotated[list[Path], Argument(help="Files or folders.")],
    out: Annotated[Path, Option(help="A new folder, or that of an earlier call to continue.")],
    method: Annotated[str | None, Option(help="median or sebb; by default the one that validated best.")] = None,
    threshold: Annotated[
        list[str] | None, Option(help="0 to 1 for all classes, or CLASS=0.3; may be repeated.")
    ] = None,
    classes: Annotated[list[str] | None, Option(help="Only these classes, with commas; may be repeated.")] = None,
    scores: Annotated[bool, Option(help="Write the frame scores.")] = True,
    plot: Annotated[bool, Option("--plot", help="Also draw each recording with its events.")] = False,
    channel: Annotated[int | None, Option(help="Listen to this one alone, counted from 1.")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda:1, or cuda:0,cuda:1; by default a GPU, if any.")] = None,
    processes: Annotated[int | None, Option(help="To share the files; by default one for each device.")] = None,
    shard: Annotated[str, Option(help="K/N does the K-th of N shares; slurm takes it from a job array.")] = "1/1",
    precision: Annotated[str, Option(help="auto, fp32, bf16 or fp16.")] = "auto",
) -> None:
    """Detect events in recordings of any length: tables, frame scores, and Audacity and Raven labels."""
    from pmam_plugin import prediction

    devices = device.split(",") if device and "," in device else []
    detector = prediction.Detector.load(model, "cpu" if devices else device, precision, channel)
    wanted = _listed_classes(classes, detector.classes) if classes else None
    detector = detector.adjusted(_thresholds(threshold or [], detector.classes), wanted)
    faults = prediction.predict(
        detector,
        audio,
        out,
        method=method,
        formats=["audacity", "raven", "plots"] if plot else ["audacity", "raven"],
        scores=scores,
        shard=shard,
        processes=processes,
        devices=devices,
    )
    print(f"Events are in {out / 'events.tsv'}, and their counts in {out / 'counts.tsv'}")
    if faults:
        raise InputError(f"{len(faults)} of the files could not be read. They are listed in {out / 'failed.tsv'}.")


def _listed_classes(options: Sequence[str], known: Collection[str]) -> list[str]:
    """Commas part the names, unless the whole is a class."""
    return [name for option in options for name in ([option] if option in known else option.split(","))]


def _thresholds(options: Sequence[str], classes: Sequence[str]) -> dict[str, float]:
    for_all: dict[str, float] = {}
    by_class = {}
    for option in options:
        name, _, number = option.rpartition("=")
        try:
            value = float(number)
        except ValueError:
            raise InputError(f"--threshold takes a number or CLASS=NUMBER, not '{option}'.") from None
        if name:
            by_class[name] = value
        else:
            for_all = dict.fromkeys(classes, value)
    return for_all | by_class


def export(
    model: Annotated[Path, Argument(help="A run, or a model's folder.")],
    out: Annotated[Path, Argument(help="A new file, such as model.onnx.")],
) -> None:
    """Write a detector as one ONNX file, from waveform to frame scores, which runs without this package."""
    from pmam_plugin.prediction import Detector
    from pmam_plugin.prediction.onnx_export import export_onnx

    difference = export_onnx(Detector.load(model, "cpu", "fp32"), out)
    print(f"Wrote {out}. On a test signal, ONNX Runtime's scores differ from ours by at most {difference:.0e}.")


def compare(
    runs: Annotated[list[Path], Argument(help="Runs, or the stock baseline's version_N or score folders.")],
    out: Annotated[Path, Option(help="The page. A .csv and a .tex file go beside it.")],
    reference: Annotated[Path | None, Option(help="Strong labels, if none of the folders names its own.")] = None,
    durations: Annotated[Path | None, Option(help="Clip durations for --reference.")] = None,
    dcase: Annotated[bool, Option("--dcase", help="Leave out clips without events, as the challenge does.")] = False,
    split: Annotated[str, Option(help="A further test set of the runs, such as test_public.")] = "test",
) -> None:
    """Compare systems on the same test clips, with seeds grouped and intervals for the differences."""
    from pmam_plugin.report import comparison

    compared = comparison.compare(runs, out, reference, durations, dcase=dcase, split=split)
    print(*map(text_table, [compared.summary, *compared.differences]), sep="\n\n", end="\n\n")
    print(*compared.notes, f"The page is {out}", sep="\n")


def evaluate(
    reference: Annotated[Path, Option(help="Strong labels.")],
    scores: Annotated[Path | None, Option(help="A folder of CLIP.tsv score files.")] = None,
    events: Annotated[Path | None, Option(help="A list of detected events.")] = None,
    durations: Annotated[Path | None, Option(help="Clip durations; by default, where the scores end.")] = None,
    allow_missing: Annotated[bool, Option("--allow-missing", help="Leave out clips that have no scores.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print every figure, as JSON.")] = False,
) -> None:
    """Score any system's frame scores or events against a reference."""
    from pmam_plugin.evaluation.folders import evaluate_events, evaluate_scores

    if scores and not events:
        metrics = evaluate_scores(scores, reference, durations, allow_missing=allow_missing)
    elif events and not scores:
        metrics = evaluate_events(events, reference, durations)
    else:
        raise InputError("Give either --scores or --events.")
    if as_json:
        print(json.dumps(metrics, indent=2))
        return
    print(text_table(metrics_table({"": metrics})))
    if unscored := metrics.get("unscored_classes"):
        print(f"Not scored, as the reference has no events of them: {some_of(unscored, 20)}.")


def postprocess(
    scores: Annotated[Path, Argument(help="A folder of raw CLIP.tsv score files.")],
    out: Annotated[Path, Option(help="A new folder.")],
    method: Annotated[str, Option(help="sebb, median or segments.")] = "sebb",
    step_filter_length: Annotated[float | None, Option(help="sebb: seconds (0.48).")] = None,
    merge_abs: Annotated[float | None, Option(help="sebb: close gaps within this difference (0.2).")] = None,
    merge_rel: Annotated[float | None, Option(help="sebb: close gaps within this ratio.")] = None,
    length: Annotated[float | None, Option(help="median (0.32; 0 is no filter) and segments (1): seconds.")] = None,
) -> None:
    """Turn frame scores into sound event bounding boxes, or smooth them."""
    from pmam_plugin.evaluation.folders import postprocess_folder
    from pmam_plugin.evaluation.postprocess import Filter

    given = {"step_filter_length": step_filter_length, "merge_abs": merge_abs, "merge_rel": merge_rel, "length": length}
    postprocess_folder(scores, out, Filter.checked(method, {k: v for k, v in given.items() if v is not None}))


COMMANDS = (predict, export, compare, evaluate, postprocess)
