"""Commands that score and compare detections."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pmam_plugin.errors import InputError, some_of
from pmam_plugin.report.result_rows import metrics_table
from pmam_plugin.terminal import text_table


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
    class_names: Annotated[Path | None, Option(help="Names for labels, as in mid_to_display_name.tsv.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print every figure, as JSON.")] = False,
) -> None:
    """Score any system's frame scores or events against a reference."""
    from pmam_plugin.evaluation.evaluate import evaluate_events, evaluate_scores

    if scores and not events:
        metrics = evaluate_scores(scores, reference, durations, allow_missing=allow_missing, class_names=class_names)
    elif events and not scores:
        metrics = evaluate_events(events, reference, durations, class_names)
    else:
        raise InputError("Give either --scores or --events.")
    if as_json:
        print(json.dumps(metrics, indent=2))
        return
    print(text_table(metrics_table({"": metrics})))
    if "psds1_macro" in metrics:
        print(f"PSDS1 without the variance penalty, on the clips that have events: {metrics['psds1_macro']:.4f}")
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
    from pmam_plugin.evaluation.evaluate import postprocess_folder
    from pmam_plugin.evaluation.postprocess import Filter

    given = {"step_filter_length": step_filter_length, "merge_abs": merge_abs, "merge_rel": merge_rel, "length": length}
    postprocess_folder(scores, out, Filter.checked(method, {k: v for k, v in given.items() if v is not None}))


COMMANDS = (compare, evaluate, postprocess)
