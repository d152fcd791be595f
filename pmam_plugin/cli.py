"""The `pmam` command. Each command imports what it needs, so that `--help` is instant."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from pmam_plugin.console import metrics_table, reporting, show_results
from pmam_plugin.errors import InputError

app = typer.Typer(
    help="Sound event detection from much unlabelled audio and few labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Data = Annotated[Path, Option(help="A YAML file with the baseline's data: block.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="For example pretrain.iterations=0.")]


@app.command()
def demo(out: Annotated[Path, Argument(help="Gets the corpus and the run.")], overrides: Overrides = None) -> None:
    """Make a small corpus of synthetic sounds and run every stage on it."""
    from pmam_plugin.demo import run_demo

    show_results(run_demo(out, overrides or []), out / "run")


@app.command()
def check(data: Data) -> None:
    """Read every label and decode every audio file, then summarise the splits."""
    from pmam_plugin.data.summary import check_corpus

    print(check_corpus(data))


@app.command()
def run(
    config: Annotated[str, Option(help="A preset (pmam, pmam_released, small) or a YAML file.")],
    data: Data,
    out: Annotated[Path, Option(help="The run's folder. The same command continues where it stopped.")],
    overrides: Overrides = None,
    fast_dev_run: Annotated[bool, Option("--fast-dev-run", help="Every stage, on a few clips.")] = False,
) -> None:
    """Pretrain, fine-tune, tune the post-processing and score."""
    from pmam_plugin.config import load_config

    settings = load_config(config, overrides or [], fast_dev_run=fast_dev_run)
    from pmam_plugin import pipeline

    show_results(pipeline.run(settings, data, out), out)


@app.command()
def evaluate(
    reference: Annotated[Path, Option(help="Strong labels.")],
    scores: Annotated[Path | None, Option(help="A folder of CLIP.tsv score files.")] = None,
    events: Annotated[Path | None, Option(help="A list of detected events.")] = None,
    durations: Annotated[Path | None, Option(help="Clip durations; by default, where the scores end.")] = None,
    allow_missing: Annotated[bool, Option("--allow-missing", help="Leave out clips that have no scores.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print every figure, as JSON.")] = False,
) -> None:
    """Score any system's frame scores or events against a reference."""
    from pmam_plugin.evaluation.files import evaluate_events, evaluate_scores

    if scores and not events:
        metrics = evaluate_scores(scores, reference, durations, allow_missing=allow_missing)
    elif events and not scores:
        metrics = evaluate_events(events, reference, durations)
    else:
        raise InputError("Give either --scores or --events.")
    print(json.dumps(metrics, indent=2) if as_json else metrics_table({"": metrics}))


@app.command()
def postprocess(
    scores: Annotated[Path, Argument(help="A folder of raw CLIP.tsv score files.")],
    out: Annotated[Path, Option(help="A new folder.")],
    method: Annotated[str, Option(help="sebb, median or segments.")] = "sebb",
    step_filter_length: Annotated[float | None, Option(help="sebb: seconds (0.48).")] = None,
    merge_abs: Annotated[float | None, Option(help="sebb: close gaps within this difference (0.2).")] = None,
    merge_rel: Annotated[float | None, Option(help="sebb: close gaps within this ratio.")] = None,
    length: Annotated[float | None, Option(help="median (0.32) and segments (1): seconds.")] = None,
) -> None:
    """Turn frame scores into sound event bounding boxes, or smooth them."""
    from pmam_plugin.evaluation.files import postprocess_folder
    from pmam_plugin.evaluation.postprocess import Filter

    given = {"step_filter_length": step_filter_length, "merge_abs": merge_abs, "merge_rel": merge_rel, "length": length}
    postprocess_folder(scores, out, Filter.checked(method, {k: v for k, v in given.items() if v is not None}))


@app.command()
def patch(
    checkout: Annotated[Path, Argument(help="The top folder of a DESED_task checkout.")],
    only: Annotated[str | None, Option(help="One patch alone: flag or libraries.")] = None,
    revert: Annotated[bool, Option("--revert", help="Take the patches out again.")] = False,
) -> None:
    """Give the stock 2024 baseline the --pmam flag, and let it run on current libraries."""
    from pmam_plugin.host.patching import PATCH_FILES, patch_checkout

    changed = patch_checkout(checkout, [only] if only else PATCH_FILES, revert=revert)
    print("\n".join(f"{'Reverted' if revert else 'Patched'} {file}" for file in changed) or "Nothing to change.")


@app.command()
def download(
    out: Annotated[Path, Argument(help="Gets the audio, the labels and data.yaml.")],
    jobs: Annotated[int, Option(min=1, help="Clips fetched at a time.")] = 3,
) -> None:
    """Fetch DESED. The same command again continues, and retries the clips that are missing."""
    from pmam_plugin.data.download import download_desed

    if missing := download_desed(out, jobs):
        print(f"{len(missing)} clips could not be had; they are listed in {out / 'missing.tsv'}.")
    print(f"Train with --data {out / 'data.yaml'}")


def main() -> None:
    with reporting():
        app()
