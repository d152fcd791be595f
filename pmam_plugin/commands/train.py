"""Commands that make models."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pmam_plugin.commands.options import Data, NewFolder, Overrides
from pmam_plugin.commands.score import compare
from pmam_plugin.console import show_results

Settings = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Such as runtime.gpus=0.")]
FastDevRun = Annotated[bool, Option("--fast-dev-run", help="Every stage, on a few clips.")]


def demo(out: Annotated[Path, Argument(help="Gets the corpus and the run.")], overrides: Overrides = None) -> None:
    """Make a small corpus of synthetic sounds and run every stage on it."""
    from pmam_plugin.demo import run_demo

    show_results(run_demo(out, overrides or []), out / "run")


def run(
    config: Annotated[str, Option(help="A preset, such as pmam, small or baseline, or a YAML file.")],
    data: Data,
    out: Annotated[Path, Option(help="The run's folder. The same command continues where it stopped.")],
    overrides: Overrides = None,
    fast_dev_run: FastDevRun = False,
) -> None:
    """Pretrain, fine-tune, tune the post-processing and score."""
    from pmam_plugin.config import load_config

    settings = load_config(config, overrides or [], fast_dev_run=fast_dev_run)
    from pmam_plugin import pipeline

    show_results(pipeline.run(settings, data, out), out)


def sweep(
    configs: Annotated[list[str], Argument(metavar="PRESET...", help="Presets or YAML files.")],
    data: Data,
    out: Annotated[Path, Option(help="Gets the runs and comparison.html. The same command continues.")],
    seeds: Annotated[int, Option(min=1, help="Each is trained with the seeds from 1 to this.")] = 3,
    settings: Settings = None,
    fast_dev_run: FastDevRun = False,
    dcase: Annotated[bool, Option("--dcase", help="Compare without event-free clips, as the challenge does.")] = False,
) -> None:
    """Train several presets over several seeds, and compare them."""
    import torch.distributed

    from pmam_plugin import pipeline

    runs = pipeline.sweep(configs, data, out, range(1, seeds + 1), settings or [], fast_dev_run=fast_dev_run)
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        compare(runs, out / "comparison.html", dcase=dcase)


def ensemble(
    models: Annotated[list[Path], Argument(help="Runs or models' folders, with the same classes.")],
    data: Data,
    out: Annotated[Path, Option(help="A run's folder, whose model is the ensemble.")],
    settings: Settings = None,
) -> None:
    """Combine several models, then tune and score them as one."""
    from pmam_plugin import pipeline
    from pmam_plugin.config import load_config

    config = load_config("pmam", ["postprocess.median.fixed={}", *(settings or [])])
    show_results(pipeline.ensemble(models, config, data, out), out)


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


def convert(
    checkpoint: Annotated[Path, Argument(help="The stock baseline's, the PMAM authors' or PretrainedSED's.")],
    out: NewFolder,
    model: Annotated[str, Option(help="teacher or student.")] = "teacher",
    beats: Annotated[Path | None, Option(help="BEATs' checkpoint. With it, the model takes any audio.")] = None,
) -> None:
    """Turn a checkpoint of the stock baseline, PMAM's authors or PretrainedSED into one of our models."""
    from pmam_plugin.files import replacing, require_empty
    from pmam_plugin.host.checkpoint import load_checkpoint

    require_empty(out)
    with replacing(out.resolve()) as draft:
        load_checkpoint(checkpoint, model, beats).save(draft)
    print(f"The model is in {out}")


def patch(
    checkout: Annotated[Path, Argument(help="The top folder of a DESED_task checkout.")],
    only: Annotated[str | None, Option(help="One patch alone: flag or libraries.")] = None,
    revert: Annotated[bool, Option("--revert", help="Take the patches out again.")] = False,
) -> None:
    """Give the stock 2024 baseline the --pmam flag, and let it run on current libraries."""
    from pmam_plugin.host.patching import PATCH_FILES, patch_checkout

    changed = patch_checkout(checkout, [only] if only else PATCH_FILES, revert=revert)
    print("\n".join(f"{'Reverted' if revert else 'Patched'} {file}" for file in changed) or "Nothing to change.")


COMMANDS = (demo, run, sweep, ensemble, embed, convert, patch)
