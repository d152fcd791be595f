"""Commands that use a trained model."""

import gc
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pmam_plugin.commands.options import Seed
from pmam_plugin.errors import InputError
from pmam_plugin.terminal import text_table

Model = Annotated[Path, Argument(help="A run, a model's folder, hf://USER/MODEL, or ATST-F_strong_1.")]
Classes = Annotated[list[str] | None, Option(help="Only these classes, with commas; may be repeated.")]
Found = Annotated[Path, Argument(help="A folder that `pmam predict` has written.")]


def predict(
    model: Model,
    audio: Annotated[list[Path], Argument(help="Files or folders.")],
    out: Annotated[Path, Option(help="A new folder, or that of an earlier call to continue.")],
    method: Annotated[str | None, Option(help="median or sebb; by default the one that validated best.")] = None,
    threshold: Annotated[
        list[str] | None, Option(help="0 to 1 for all classes, or CLASS=0.3; may be repeated.")
    ] = None,
    classes: Classes = None,
    scores: Annotated[bool, Option(help="Write the frame scores.")] = True,
    plot: Annotated[bool, Option("--plot", help="Also draw each recording with its events.")] = False,
    channel: Annotated[int | None, Option(help="Counted from 1; by default as in training.")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda:1, or cuda:0,cuda:1; by default a GPU, if any.")] = None,
    processes: Annotated[int | None, Option(help="To share the files; by default one for each device.")] = None,
    shard: Annotated[str, Option(help="K/N does the K-th of N shares; slurm takes it from a job array.")] = "1/1",
    precision: Annotated[str, Option(help="auto, fp32, bf16 or fp16.")] = "auto",
    time_format: Annotated[str | None, Option(help="How paths give the start, such as %y%m%d-%H%M.")] = None,
    group: Annotated[str | None, Option(help="A regular expression. Its match in a name is the site.")] = None,
) -> None:
    """Detect events in recordings of any length: tables, frame scores, and Audacity and Raven labels."""
    gc.disable()  # the libraries' million objects are no garbage, and looking through them slows the start and the exit
    from pmam_plugin import prediction

    gc.freeze()
    gc.enable()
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
        time_format=time_format,
        group=group,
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
            raise InputError(f"A threshold is a number or CLASS=NUMBER, not '{option}'.") from None
        if name:
            by_class[name] = value
        else:
            for_all = dict.fromkeys(classes, value)
    return for_all | by_class


def review(
    found: Found,
    out: Annotated[Path, Option(help="A new folder.")],
    per_class: Annotated[int, Option(min=1, help="Detections of each class.")] = 50,
    classes: Classes = None,
    seed: Seed = 0,
) -> None:
    """Write a page that plays a sample of the detections, and asks whether each is right."""
    from pmam_plugin.prediction.batch.folder import ResultsFolder
    from pmam_plugin.prediction.review.page import PAGE, write_review

    folder = ResultsFolder(found)
    wanted = [folder.spelling(name) for name in _listed_classes(classes or folder.classes, folder.classes)]
    count = write_review(folder, out, wanted, per_class, seed)
    print(f"Open {out / PAGE} in a browser. It has {count} detections.")


def calibrate(
    found: Found,
    answers: Annotated[list[Path] | None, Argument(help="Tables that the page of `pmam review` has saved.")] = None,
    target: Annotated[float, Option(help="The precision that the thresholds are for.")] = 0.9,
    apply: Annotated[bool, Option("--apply", help="Leave what is under the thresholds out of the results.")] = False,
) -> None:
    """From a review's answers: each class's precision, its threshold for a wanted precision, and labels."""
    from pmam_plugin.prediction.batch.folder import ResultsFolder
    from pmam_plugin.prediction.review import answers as reviewed

    folder = ResultsFolder(found)
    rows = reviewed.calibrate(folder, answers or [], target)
    header = ["class", "detections", "yes", "no", "unsure", "precision (95 %)", f"threshold for {target:g}", "keeps"]
    print(text_table([header, *(row.cells() for row in rows)]))
    if any(row.precision is not None and row.threshold is None for row in rows):
        print("A threshold cannot be had if confident detections are often wrong, or come from too few recordings.")
    print(f"The table is {found / reviewed.PRECISION}, and the answers as labels are {found / reviewed.LABELS}.")
    if apply:
        thresholds = {row.event_label: row.threshold for row in rows if row.threshold is not None}
        folder.set_least_confidences(thresholds)
        print(f"The results now have the thresholds of {len(thresholds)} classes. The other classes are as they were.")


def activity(found: Found) -> None:
    """Plot each class's detections by site, day and hour."""
    from pmam_plugin.prediction.batch.activity import write_activity
    from pmam_plugin.prediction.batch.folder import ResultsFolder

    print(f"Open {write_activity(ResultsFolder(found))} in a browser.")


def threshold(
    found: Found,
    thresholds: Annotated[list[str], Argument(help="0 to 1 for all classes, or CLASS=0.8. With 0, all events return.")],
) -> None:
    """Leave the less confident events out of a folder of results, without scoring the audio again."""
    from pmam_plugin.prediction.batch.folder import ResultsFolder

    folder = ResultsFolder(found)
    folder.set_least_confidences(_thresholds(thresholds, folder.classes))
    print(f"The tables in {found} have {sum(len(entry.events) for entry in folder.results())} events.")


def export(
    model: Model,
    out: Annotated[Path, Argument(help="A new file, such as model.onnx.")],
) -> None:
    """Write a detector as one ONNX file, from waveform to frame scores, which runs without this package."""
    from pmam_plugin.prediction import Detector
    from pmam_plugin.prediction.onnx_export import export_onnx

    difference = export_onnx(Detector.load(model, "cpu", "fp32"), out)
    print(f"Wrote {out}. On a test signal, ONNX Runtime's scores differ from ours by at most {difference:.0e}.")


COMMANDS = (predict, review, calibrate, threshold, activity, export)
