"""The baseline's command line, in front of our pipeline."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from pmam_plugin.console import reporting, show_results
from pmam_plugin.errors import InputError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Train and score a system for DCASE 2024 Task 4.")
    add = parser.add_argument
    add("--pmam", nargs="?", const="pmam", metavar="PRESET", help="train PMAM, from a preset (pmam) or a YAML file")
    add("--conf_file", type=Path, default="confs/pretrained.yaml", help="a file with the baseline's data: block")
    add("--log_dir", type=Path, default="exp/2024_pmam", help="the run's folder")
    add("--gpus", type=int, help="GPUs on each node; 0 is the CPU; by default one, if there is one")
    add("--fast_dev_run", action="store_true", help="every stage, on a few clips")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--resume_from_checkpoint", type=Path, metavar="PATH", help="continue the run that holds this last.ckpt")
    mode("--test_from_checkpoint", type=Path, metavar="MODEL", help="score a run or a model on the test splits")
    mode("--eval_from_checkpoint", type=Path, metavar="MODEL", help="write its scores for the evaluation set")
    add("overrides", nargs="*", metavar="KEY=VALUE", help="for example pretrain.iterations=0")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_intermixed_args(argv)
    if arguments.pmam and "=" in arguments.pmam:  # `--pmam seed=1` names no preset
        arguments.pmam, arguments.overrides = "pmam", [arguments.pmam, *arguments.overrides]
    with reporting():
        _run(arguments)


def _run(arguments: argparse.Namespace) -> None:
    from pmam_plugin import pipeline
    from pmam_plugin.config import load_config

    overrides = arguments.overrides + ([] if arguments.gpus is None else [f"runtime.gpus={arguments.gpus}"])
    if not arguments.resume_from_checkpoint:
        overrides = _from_stock_config(arguments.conf_file) + overrides
    if model := arguments.test_from_checkpoint or arguments.eval_from_checkpoint:
        split = "test" if arguments.test_from_checkpoint else "eval"
        config = load_config("pmam", overrides, fast_dev_run=arguments.fast_dev_run)
        out = arguments.log_dir / split
        show_results(pipeline.score_saved(model, config, arguments.conf_file, out, evaluation=split == "eval"), out)
        return
    if arguments.resume_from_checkpoint:
        out = _run_holding(arguments.resume_from_checkpoint)
        config = load_config(out / "config.yaml", overrides)
    elif arguments.pmam:
        out = arguments.log_dir
        config = load_config(arguments.pmam, overrides, fast_dev_run=arguments.fast_dev_run)
    else:
        raise InputError("Pass --pmam, or --pmam PRESET.")
    show_results(pipeline.run(config, arguments.conf_file, out), out)


def _from_stock_config(path: Path) -> list[str]:
    """Besides its data, a stock config gives the seed and the embeddings' folder. The rest describes its CRNN."""
    from pmam_plugin.config.loading import read_yaml

    stock = read_yaml(path)
    seed, stored = stock.get("training", {}).get("seed"), stock.get("pretrained", {})
    overrides = [] if seed is None else [f"seed={seed}"]
    if stored.get("extracted_embeddings_dir"):
        overrides.append(f"embeddings={Path(stored['extracted_embeddings_dir'], stored.get('model', ''))}")
    return overrides


def _run_holding(checkpoint: Path) -> Path:
    for folder in (checkpoint, *checkpoint.resolve().parents[:3]):
        if (folder / "stages").is_dir() and (folder / "config.yaml").is_file():
            return folder
    raise InputError(f"{checkpoint}: not part of a run. Give RUN or RUN/stages/STAGE.partial/last.ckpt.")
