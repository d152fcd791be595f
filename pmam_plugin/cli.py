"""The `pmam` command. Each command imports what it needs, so that `--help` is instant."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from pmam_plugin.console import metrics_table, reporting, show_results, text_table
from pmam_plugin.errors import InputError

app = typer.Typer(
    help="Sound event detection from much unlabelled audio and few labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Data = Annotated[Path, Option(help="A YAML file with the baseline's data: block.")]
NewFolder = Annotated[Path, Argument(help="A new folder.")]
Seed = Annotated[int, Option(min=0)]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="For example pretrain.iterations=0.")]


@app.command()
def demo(out: Annotated[Path, Argument(help="Gets the corpus and the run.")], overrides: Overrides = None) -> None:
    """Make a small corpus of synthetic sounds and run every stage on it."""
    from pmam_plugin.demo import run_demo

    show_results(run_demo(out, overrides or []), out / "run")


@app.command()
def init(
    folder: Annotated[Path, Argument(help="Recordings, at any depth. Those with no labels become unlabelled audio.")],
    out: Annotated[Path, Option(help="A new folder, for data.yaml and its tables.")],
    labels: Annotated[list[Path] | None, Argument(help="Tables, Audacity or Raven files, or folders of them.")] = None,
    validation: Annotated[float, Option(help="Share of the recordings with timed labels.")] = 0.15,
    test: Annotated[float, Option(help="Likewise.")] = 0.15,
    group: Annotated[str | None, Option(help="A regular expression. Paths with the same match stay together.")] = None,
    seed: Seed = 0,
) -> None:
    """Write a data.yaml for your own recordings and labels, split by recording."""
    from pmam_plugin.data.initialising import initialise

    _summarise(initialise(folder, labels or [], out, validation=validation, test=test, group=group, seed=seed))


@app.command()
def synthesize(
    sound_bank: Annotated[Path, Argument(help="Holds a folder of isolated sounds for each class.")],
    out: NewFolder,
    clips: Annotated[int, Option(min=1, help="For training. Validation and test get a fifth as many each.")] = 500,
    seconds: Annotated[float, Option(min=1, max=600, help="Length of a clip.")] = 10,
    rate: Annotated[int, Option(min=8000, max=192_000, help="Sample rate.")] = 32_000,
    backgrounds: Annotated[Path | None, Option(help="Recordings to use in place of noise.")] = None,
    seed: Seed = 0,
) -> None:
    """Mix strongly labelled soundscapes from isolated sounds."""
    from pmam_plugin.data import sound_bank as mixer

    _summarise(
        mixer.synthesize(sound_bank, out, clips=clips, seconds=seconds, rate=rate, backgrounds=backgrounds, seed=seed)
    )


def _summarise(data: Path) -> None:
    from pmam_plugin.data.corpus import load_corpus
    from pmam_plugin.data.summary import describe

    print(f"{describe(load_corpus(data))}\nTrain with --data {data}")


@app.command()
def check(data: Data) -> None:
    """Read every label and decode every audio file, then summarise the splits."""
    from pmam_plugin.data.summary import check_corpus

    print(check_corpus(data))


@app.command()
def run(
    config: Annotated[str, Option(help="A preset, such as pmam, small or baseline, or a YAML file.")],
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
def predict(
    model: Annotated[Path, Argument(help="A run, or a model's folder.")],
    audio: Annotated[list[Path], Argument(help="Files or folders.")],
    out: Annotated[Path, Option(help="A new folder.")],
    method: Annotated[str | None, Option(help="median or sebb; by default the one that validated best.")] = None,
    plot: Annotated[bool, Option("--plot", help="Also draw each recording with its events.")] = False,
    device: Annotated[str | None, Option(help="Such as cpu or cuda:1; by default a GPU, if there is one.")] = None,
    precision: Annotated[str, Option(help="auto, fp32, bf16 or fp16.")] = "auto",
) -> None:
    """Detect events in recordings of any length: a DESED table, frame scores, and Audacity and Raven labels."""
    from pmam_plugin import prediction
    from pmam_plugin.inference import Detector

    formats = ["audacity", "raven", *(["plots"] if plot else [])]
    faults = prediction.predict(Detector.load(model, device, precision), audio, out, method=method, formats=formats)
    print(f"Events are in {out / 'events.tsv'}")
    if faults:
        raise InputError(f"{len(faults)} of the files could not be read. They are listed in {out / 'failed.tsv'}.")


@app.command()
def compare(
    runs: Annotated[list[Path], Argument(help="Runs, or the stock baseline's version_N or score folders.")],
    out: Annotated[Path, Option(help="The page. A .csv and a .tex file go beside it.")],
    reference: Annotated[Path | None, Option(help="Strong labels, if none of them is a run.")] = None,
    durations: Annotated[Path | None, Option(help="Clip durations for --reference.")] = None,
    dcase: Annotated[bool, Option("--dcase", help="Leave out clips without events, as the challenge does.")] = False,
) -> None:
    """Compare systems on the same test clips, with seeds grouped and intervals for the differences."""
    from pmam_plugin.report import comparison

    tables = comparison.compare(runs, out, reference, durations, dcase=dcase)
    print(*(text_table(table) for table in tables if len(table) > 1), f"The page is {out}", sep="\n\n")


@app.command()
def ensemble(
    models: Annotated[list[Path], Argument(help="Runs or models' folders, with the same classes.")],
    data: Data,
    out: Annotated[Path, Option(help="A run's folder, whose model is the ensemble.")],
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Such as runtime.gpus=0.")] = None,
) -> None:
    """Average several models, then tune and score them as one."""
    from pmam_plugin import pipeline
    from pmam_plugin.config import load_config

    config = load_config("pmam", ["postprocess.median.fixed={}", *(settings or [])])
    show_results(pipeline.ensemble(models, config, data, out), out)


@app.command()
def embed(
    data: Data,
    out: Annotated[Path, Option(help="Gets one HDF5 file for each split.")],
    backbone: Annotated[str, Option(help="beats, passt, ast, whisper, or one from another package.")] = "beats",
    weights: Annotated[str | None, Option(help="A file, a folder or a hub name.")] = None,
    evaluation: Annotated[bool, Option("--eval", help="The evaluation set, instead of the other splits.")] = False,
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as runtime.gpus=2.")] = None,
) -> None:
    """Write a backbone's frame embeddings in the baseline's HDF5 format."""
    from pmam_plugin import pipeline
    from pmam_plugin.config import load_config

    chosen = json.dumps({"name": backbone, "weights": weights})
    config = load_config("pmam", [f"model.backbone={chosen}", *(overrides or [])])
    written = pipeline.embed(config.model.backbone, data, out, config.runtime, evaluation=evaluation)
    print(f"{len(written)} files are in {out}. Train on them with embeddings={out}")


@app.command()
def convert(
    checkpoint: Annotated[Path, Argument(help="A .ckpt file of the stock 2024 baseline.")],
    out: NewFolder,
    model: Annotated[str, Option(help="teacher or student.")] = "teacher",
    beats: Annotated[Path | None, Option(help="BEATs' checkpoint. With it, the model takes any audio.")] = None,
) -> None:
    """Turn a checkpoint of the stock baseline into one of our models."""
    from pmam_plugin.files import replacing, require_empty
    from pmam_plugin.host.checkpoint import load_stock_checkpoint

    require_empty(out)
    with replacing(out.resolve()) as draft:
        load_stock_checkpoint(checkpoint, model, beats).save(draft)
    print(f"The model is in {out}")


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
