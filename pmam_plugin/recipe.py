"""The baseline's command line, in front of our pipeline."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pmam_plugin.console import reporting, show_results
from pmam_plugin.errors import InputError
from pmam_plugin.files import CONFIG
from pmam_plugin.kernels.allocator import reuse_freed_memory

DEFAULT_CONF = Path("confs/pretrained.yaml")
# The settings that scoring a trained model uses.
SCORING_RUNTIME = "gpus cpu_processes nodes precision speedups workers inference_batch energy_country cache_dir"
SCORING = ["embeddings", "max_clips", *(f"runtime.{name}" for name in SCORING_RUNTIME.split())]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Train and score a system for DCASE 2024 Task 4.")
    add = parser.add_argument
    add(
        "--pmam",
        nargs="?",
        const="",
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
        arguments.pmam, arguments.overrides = "", [arguments.pmam, *arguments.overrides]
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
    """Besides its data and embeddings, a stock config gives the seed. The preset gives the rest."""
    from pmam_plugin import pipeline
    from pmam_plugin.config.loading import load_config, read_yaml

    conf_file, out = arguments.conf_file or DEFAULT_CONF, _log_dir(arguments)
    seed = read_yaml(conf_file).get("training", {}).get("seed")
    inherited = [] if seed is None else [f"seed={seed}"]
    preset = "baseline" if arguments.pmam is None else arguments.pmam or "pmam"
    config = load_config(preset, [*inherited, *overrides], fast_dev_run=arguments.fast_dev_run)
    show_results(pipeline.run(config, conf_file, out), out)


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
    if arguments.log_dir and arguments.log_dir.resolve() != run.resolve():
        raise InputError(f"{run}: continues in its own folder, not in {arguments.log_dir}. Leave --log_dir out.")
    config = load_config(run / CONFIG, overrides)
    if arguments.fast_dev_run and not config.max_clips:
        raise InputError(f"{run}: was not trained with --fast_dev_run, so it cannot go on with it.")
    _refuse_another_preset(arguments, overrides, run)
    show_results(pipeline.run(config, data_file, run), run)


def _score(arguments: argparse.Namespace, overrides: list[str]) -> None:
    from pmam_plugin import pipeline
    from pmam_plugin.config import load_config
    from pmam_plugin.host.settings import is_within, refuse_changes

    model = arguments.test_from_checkpoint or arguments.eval_from_checkpoint
    evaluation = bool(arguments.eval_from_checkpoint)
    run = _run_holding(model)
    if run:  # its devices need not be at hand any more, and a trial's few clips are not the test
        fresh = [
            "runtime={gpus: null, nodes: 1, cpu_processes: 1}",
            f"max_clips={2 if arguments.fast_dev_run else 'null'}",
        ]
        config = load_config(run / CONFIG, [*fresh, *overrides])
        stored = load_config(run / CONFIG)
        fixed = [key for key in config.by_hand if not is_within(key, SCORING)]
        advice = "A test cannot change that. Train again with it, which keeps the stages that it does not affect."
        refuse_changes(config, stored, fixed, run, advice)
        _refuse_another_preset(arguments, overrides, run)
    else:
        config = load_config("baseline", overrides, fast_dev_run=arguments.fast_dev_run)
        unused = [key for key in sorted(config.by_hand) if not is_within(key, SCORING)]
        if unused := [*unused, *filter(None, [arguments.pmam])]:
            raise InputError(f"{model}: is scored as it was saved, so {', '.join(unused)} would have no effect.")
    data_file = arguments.conf_file or (run and _own_data_file(run)) or DEFAULT_CONF
    out = _log_dir(arguments) / ("eval" if evaluation else "test")
    with _as_our_model(model) as folder:
        show_results(pipeline.score_saved(folder, config, data_file, out, evaluation=evaluation), out)


def _refuse_another_preset(arguments: argparse.Namespace, overrides: list[str], run: Path) -> None:
    """A run keeps its own settings, so `--pmam` can only say what they are."""
    from pmam_plugin.config.loading import load_config, read_yaml
    from pmam_plugin.host.settings import refuse_another_preset

    stored = load_config(run / CONFIG)
    if arguments.pmam:
        is_trial = arguments.fast_dev_run and bool(stored.max_clips)
        preset = load_config(arguments.pmam, overrides, fast_dev_run=is_trial)
        derived = [choice["setting"] for choice in read_yaml(run / CONFIG).get("choices", [])]
        overridden = [override.partition("=")[0] for override in overrides]
        refuse_another_preset(preset, stored, [*derived, *overridden], run)
    elif arguments.pmam is not None and stored.model.architecture != "pmam":
        raise InputError(f"{run}: is not a PMAM run. It keeps its own settings, so leave --pmam out.")


def _log_dir(arguments: argparse.Namespace) -> Path:
    return arguments.log_dir or Path("exp", "2024_baseline" if arguments.pmam is None else "2024_pmam")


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
