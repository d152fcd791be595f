"""The baseline's command line, in front of our pipeline."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pmam_plugin.console import reporting, show_results
from pmam_plugin.errors import InputError
from pmam_plugin.kernels.allocator import reuse_freed_memory


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Train and score a system for DCASE 2024 Task 4.")
    add = parser.add_argument
    add(
        "--pmam",
        nargs="?",
        const="pmam",
        metavar="PRESET",
        help="train this preset (pmam) or YAML file, not the baseline",
    )
    add("--conf_file", type=Path, default="confs/pretrained.yaml", help="a file with the baseline's data: block")
    add("--log_dir", type=Path, help="the run's folder; by default exp/2024_pmam or exp/2024_baseline")
    add("--gpus", type=int, help="GPUs on each node; 0 is the CPU; by default one, if there is one")
    add("--fast_dev_run", action="store_true", help="every stage, on a few clips")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--resume_from_checkpoint", type=Path, metavar="PATH", help="continue the run that holds this last.ckpt")
    mode(
        "--test_from_checkpoint",
        type=Path,
        metavar="MODEL",
        help="score a run, a model or a stock .ckpt on the test splits",
    )
    mode("--eval_from_checkpoint", type=Path, metavar="MODEL", help="write its scores for the evaluation set")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for example pretrain.iterations=0")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_intermixed_args(argv)
    if arguments.pmam and "=" in arguments.pmam:  # `--pmam seed=1` names no preset
        arguments.pmam, arguments.overrides = "pmam", [arguments.pmam, *arguments.overrides]
    reuse_freed_memory()
    with reporting():
        _run(arguments)


def _run(arguments: argparse.Namespace) -> None:
    from pmam_plugin import pipeline
    from pmam_plugin.config import load_config
    from pmam_plugin.config.loading import read_yaml

    overrides = arguments.overrides + ([] if arguments.gpus is None else [f"runtime.gpus={arguments.gpus}"])
    if arguments.resume_from_checkpoint:
        out = _run_holding(arguments.resume_from_checkpoint)
        show_results(pipeline.run(load_config(out / "config.yaml", overrides), arguments.conf_file, out), out)
        return
    # Besides its data and embeddings, a stock config gives the seed. The preset gives the rest.
    seed = read_yaml(arguments.conf_file).get("training", {}).get("seed")
    overrides = ([] if seed is None else [f"seed={seed}"]) + overrides
    config = load_config(arguments.pmam or "baseline", overrides, fast_dev_run=arguments.fast_dev_run)
    out = arguments.log_dir or Path("exp", "2024_pmam" if arguments.pmam else "2024_baseline")
    if model := arguments.test_from_checkpoint or arguments.eval_from_checkpoint:
        evaluation = bool(arguments.eval_from_checkpoint)
        out /= "eval" if evaluation else "test"
        with _as_our_model(model) as folder:
            show_results(pipeline.score_saved(folder, config, arguments.conf_file, out, evaluation=evaluation), out)
    else:
        show_results(pipeline.run(config, arguments.conf_file, out), out)


@contextmanager
def _as_our_model(path: Path) -> Iterator[Path]:
    if path.suffix != ".ckpt":
        yield path
        return
    from pmam_plugin.host.checkpoint import load_stock_checkpoint

    with tempfile.TemporaryDirectory() as folder:
        load_stock_checkpoint(path).save(Path(folder))
        yield Path(folder)


def _run_holding(checkpoint: Path) -> Path:
    for folder in (checkpoint, *checkpoint.resolve().parents[:3]):
        if (folder / "stages").is_dir() and (folder / "config.yaml").is_file():
            return folder
    raise InputError(f"{checkpoint}: not part of a run. Give RUN or RUN/stages/STAGE.partial/last.ckpt.")
