"""The baseline's command line, in front of our pipeline."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pmam_plugin.console import reporting, show_results
from pmam_plugin.errors import InputError
from pmam_plugin.files import CONFIG
from pmam_plugin.kernels.allocator import reuse_freed_memory

if TYPE_CHECKING:
    from pmam_plugin.config import Config

DEFAULT_CONF = Path("confs/pretrained.yaml")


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
    add(
        "--conf_file",
        type=Path,
        help=f"a file with the baseline's data: block; by default a run's own, or {DEFAULT_CONF}",
    )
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
    """What recipes/dcase2024_pmam/train_pretrained.py runs."""
    arguments = _parser().parse_intermixed_args(argv)
    if arguments.pmam and "=" in arguments.pmam:  # `--pmam seed=1` names no preset
        arguments.pmam, arguments.overrides = "pmam", [arguments.pmam, *arguments.overrides]
    reuse_freed_memory()
    with reporting():
        _run(arguments)


def _run(arguments: argparse.Namespace) -> None:
    overrides = arguments.overrides + ([] if arguments.gpus is None else [f"runtime.gpus={arguments.gpus}"])
    if arguments.resume_from_checkpoint:
        _resume(arguments, overrides)
    elif arguments.test_from_checkpoint or arguments.eval_from_checkpoint:
        _score(arguments, overrides)
    else:
        _train(arguments, overrides)


def _train(arguments: argparse.Namespace, overrides: list[str]) -> None:
    from pmam_plugin import pipeline

    out = _log_dir(arguments)
    show_results(pipeline.run(_new_config(arguments, overrides), arguments.conf_file or DEFAULT_CONF, out), out)


def _resume(arguments: argparse.Namespace, overrides: list[str]) -> None:
    from pmam_plugin import pipeline
    from pmam_plugin.config import load_config

    run = _run_holding(arguments.resume_from_checkpoint)
    if run is None:
        raise InputError(
            f"{arguments.resume_from_checkpoint}: not part of a run. Give RUN or RUN/stages/STAGE.partial/last.ckpt."
        )
    data_file = arguments.conf_file or _own_data_file(run)
    if data_file is None:
        raise InputError(f"{run}: an earlier release made this run, and did not record its data. Give its --conf_file.")
    show_results(pipeline.run(load_config(run / CONFIG, overrides), data_file, run), run)


def _score(arguments: argparse.Namespace, overrides: list[str]) -> None:
    from pmam_plugin import pipeline
    from pmam_plugin.config import load_config

    model = arguments.test_from_checkpoint or arguments.eval_from_checkpoint
    evaluation = bool(arguments.eval_from_checkpoint)
    run = _run_holding(model)
    if run:  # its devices need not be at hand any more, and a trial's few clips are not the test
        fresh = [
            "runtime={gpus: null, nodes: 1, cpu_processes: 1}",
            f"max_clips={2 if arguments.fast_dev_run else 'null'}",
        ]
        config = load_config(run / CONFIG, [*fresh, *overrides])
    else:
        config = _new_config(arguments, overrides)
    data_file = arguments.conf_file or (run and _own_data_file(run)) or DEFAULT_CONF
    out = _log_dir(arguments) / ("eval" if evaluation else "test")
    with _as_our_model(model) as folder:
        show_results(pipeline.score_saved(folder, config, data_file, out, evaluation=evaluation), out)


def _new_config(arguments: argparse.Namespace, overrides: list[str]) -> "Config":
    """Besides its data and embeddings, a stock config gives the seed. The preset gives the rest."""
    from pmam_plugin.config.loading import load_config, read_yaml

    seed = read_yaml(arguments.conf_file or DEFAULT_CONF).get("training", {}).get("seed")
    inherited = [] if seed is None else [f"seed={seed}"]
    return load_config(arguments.pmam or "baseline", [*inherited, *overrides], fast_dev_run=arguments.fast_dev_run)


def _log_dir(arguments: argparse.Namespace) -> Path:
    return arguments.log_dir or Path("exp", "2024_pmam" if arguments.pmam else "2024_baseline")


@contextmanager
def _as_our_model(path: Path) -> Iterator[Path]:
    if path.suffix != ".ckpt":
        yield path
        return
    from pmam_plugin.host.checkpoint import load_stock_checkpoint

    with tempfile.TemporaryDirectory() as folder:
        load_stock_checkpoint(path).save(Path(folder))
        yield Path(folder)


def _run_holding(path: Path) -> Path | None:
    from pmam_plugin.pipeline.store.stage import is_run

    folders = (path, *path.resolve().parents[:3])
    return next((folder for folder in folders if (folder / CONFIG).is_file() and is_run(folder)), None)


def _own_data_file(run: Path) -> Path | None:
    from pmam_plugin.config.loading import read_yaml

    return run / CONFIG if "data" in read_yaml(run / CONFIG) else None
