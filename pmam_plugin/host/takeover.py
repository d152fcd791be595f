"""Pretraining for the stock recipe, and putting the result in the place of its CRNN."""

import argparse
import functools
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from pmam_plugin import pipeline
from pmam_plugin.audio.cache import default_cache_dir
from pmam_plugin.config import Config, load_config
from pmam_plugin.config.common import Tree
from pmam_plugin.config.migration import migrated
from pmam_plugin.corpus.corpus import Corpus
from pmam_plugin.corpus.splits import TEST_SPLITS, kind_of
from pmam_plugin.errors import InputError
from pmam_plugin.files import TRUNK
from pmam_plugin.host.cleaning import ALL_SPLITS, read_stock_corpus, use_cleaned_lists, without_copies
from pmam_plugin.host.compat import checkpoint_settings
from pmam_plugin.host.datasets import ConvertedAudio
from pmam_plugin.host.schedule import (
    adapted_training,
    follows_our_schedule,
    refuse_what_would_be_ignored,
    steps_per_epoch,
)
from pmam_plugin.host.stock_model import StockModel
from pmam_plugin.host.trainer import pmam_trainer
from pmam_plugin.models.building import add_heads
from pmam_plugin.models.macs import count_macs
from pmam_plugin.models.network import Network, Trunk
from pmam_plugin.models.pmam import Pmam
from pmam_plugin.models.storage import build_model, describe_model, load_trunk
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.store.leakage import DataUse, finetuning_uses, read_data_use
from pmam_plugin.pipeline.store.stage import RunFolder
from pmam_plugin.training.cluster.processes import Cluster

PRETRAINING = "pmam"  # its folder, in the log folder


class _Start(NamedTuple):
    """What the stock trainer is given."""

    config: Config
    model: Network
    has_our_schedule: bool


def take_over(recipe: Tree, stock: Tree, arguments: argparse.Namespace, preset: str, overrides: list[str]) -> None:
    """`recipe` is the namespace of the stock train_pretrained.py, and `stock` its config. Both are changed."""
    inherited = [f"seed={stock['training']['seed'] or 0}", f"runtime.gpus={arguments.gpus}"]
    config = load_config(preset, [*inherited, *overrides], fast_dev_run=arguments.fast_dev_run)
    if config.model.architecture != "pmam":
        raise InputError(f"{preset}: is not a PMAM model. Train it with `pmam run` or recipes/dcase2024_pmam.")
    refuse_what_would_be_ignored(config)
    corpus = read_stock_corpus(Path(arguments.conf_file), _splits_in_use(arguments))

    testing = arguments.eval_from_checkpoint or arguments.test_from_checkpoint
    if checkpoint := testing or arguments.resume_from_checkpoint:
        start = _from_checkpoint(Path(checkpoint), config, stock["training"])
    else:
        adapted_training(stock["training"], config, fast_dev_run=arguments.fast_dev_run)  # to refuse before pretraining
        model = _pretrain(config, arguments, recipe["get_encoder"](stock).labels)
        start = _Start(config, model, follows_our_schedule(stock["training"], config))
    if not isinstance(start.model, Pmam):
        raise InputError(f"{config.start_from}: is not a PMAM run.")

    uses: list[DataUse] = []
    if not testing:
        folder = RunFolder(Path(arguments.log_dir, PRETRAINING), Cluster(config.runtime), config.seed)
        run = RunContext.open(start.config, folder, corpus, start.model.trunk)
        corpus = without_copies(corpus, run.audio)
        uses = [*read_data_use(folder.path / TRUNK), *finetuning_uses(replace(run, corpus=corpus))]
        if start.config.by_hand:  # a checkpoint of format 1 has no such record, and keeps the stock config's schedule
            stock["training"] = adapted_training(stock["training"], start.config, fast_dev_run=arguments.fast_dev_run)
    stock["pmam"] = {
        "config": start.config.model_dump(mode="json"),
        "by_hand": sorted(start.config.by_hand),
        "model": describe_model(start.model),
    }
    adopt_frame_rate(stock, start.model.trunk)
    _use_original_audio(recipe, stock, corpus, start)
    use_cleaned_lists(recipe, stock, corpus, Path(arguments.log_dir))
    _swap_in(recipe, start.model, start, uses)
    _adapt_lightning(recipe, Path(arguments.log_dir), steps_per_epoch(start.config))


def clean_for_the_crnn(recipe: Tree, stock: Tree, arguments: argparse.Namespace) -> None:
    """Give the stock CRNN the clips that PMAM gets."""
    corpus = read_stock_corpus(Path(arguments.conf_file), _splits_in_use(arguments))
    use_cleaned_lists(recipe, stock, without_copies(corpus), Path(arguments.log_dir))
    _adapt_lightning(recipe, Path(arguments.log_dir), None)


def adopt_frame_rate(stock: Tree, trunk: Trunk) -> None:
    """The recipe encodes labels on its own frame grid, and gives median lengths in frames."""
    grid = trunk.grid
    stock_frame = stock["feats"]["hop_length"] * stock["data"]["net_subsample"] / stock["data"]["fs"]
    lengths = (grid.frames_in(frames * stock_frame) for frames in stock["net"]["median_filter"])
    stock["net"]["median_filter"] = [frames // 2 * 2 + 1 for frames in lengths]
    stock["data"] |= {"fs": grid.sample_rate, "net_subsample": 1}
    stock["feats"]["hop_length"] = grid.hop
    stock["scaler"]["statistic"] = "instance"  # PMAM has its own scaling, so a pass over the data would be wasted


def _splits_in_use(arguments: argparse.Namespace) -> list[str]:
    if arguments.eval_from_checkpoint:
        return ["eval"]
    return list(TEST_SPLITS) if arguments.test_from_checkpoint else ALL_SPLITS


def _pretrain(config: Config, arguments: argparse.Namespace, classes: list[str]) -> Network:
    out = Path(arguments.log_dir, PRETRAINING)
    pipeline.run(config, arguments.conf_file, out, pretrain_only=True)
    torch.manual_seed(config.seed)
    return add_heads(load_trunk(out / TRUNK), classes, frame_bias=config.finetune.classifier_bias)


def _from_checkpoint(checkpoint: Path, given: Config, training: Tree) -> _Start:
    """The settings and the architecture that it was trained with. The recipe loads the weights itself."""
    saved = checkpoint_settings(checkpoint).get("pmam")
    if saved is None:
        raise InputError(f"{checkpoint}: was not trained with --pmam.")
    settings = migrated(saved["config"], checkpoint)
    runtime = given.runtime.model_dump() | {"accumulate": settings["runtime"]["accumulate"]}
    config = Config.model_validate(settings | {"runtime": runtime, "by_hand": saved.get("by_hand", [])})
    for key in sorted(given.by_hand):
        if key.startswith(("model.", "finetune.", "decode.")) and given.value_at(key) != config.value_at(key):
            raise InputError(f"{checkpoint}: was trained with {key}={config.value_at(key)}, which cannot be changed.")
    model = build_model(saved["model"])
    assert isinstance(model, Network)
    return _Start(config, model, "by_hand" in saved and follows_our_schedule(training, config))


def _use_original_audio(recipe: Tree, stock: Tree, corpus: Corpus, start: _Start) -> None:
    for name in corpus.splits.keys() & {*ALL_SPLITS, "eval"}:
        prefix, source = kind_of(name).prefix, corpus.splits[name].source
        stock["data"][f"{prefix}_folder"] = str(source.folder)
        if source.durations:
            stock["data"][f"{prefix}_dur"] = str(source.durations)
        elif name in ("synth_val", "test"):
            recipe["generate_tsv_wav_durations"](str(source.folder), stock["data"][f"{prefix}_dur"])
    cache = start.config.runtime.cache_dir or default_cache_dir()
    sample_rate = start.model.trunk.grid.sample_rate
    for name in ("StronglyAnnotatedSet", "WeakSet", "UnlabeledSet"):
        recipe[name] = functools.partial(ConvertedAudio, recipe[name], sample_rate, cache, corpus.channel)


def _swap_in(recipe: Tree, model: Pmam, start: _Start, uses: list[DataUse]) -> None:
    config = start.config
    if model.trunk.embedding_source != "files":
        recipe["get_embeddings_name"] = lambda *_: None
    macs = f"{count_macs(model) / 1e9:.3f}G"
    recipe["calculate_macs"] = lambda *_: (macs, None)
    recipe["CRNN"] = lambda **_: StockModel(model.train(), config.decode, config.runtime.precision)
    recipe["SEDTask4"] = pmam_trainer(recipe["SEDTask4"], config, start.has_our_schedule, uses)


def _adapt_lightning(recipe: Tree, log_dir: Path, most_steps: int | None) -> None:
    lightning = recipe["pl"]

    def trainer(**options: Any) -> Any:
        if options["logger"] is True:  # a checkpoint's test, which would write into the working directory
            options["logger"] = recipe["TensorBoardLogger"](log_dir.parent, log_dir.name)
        if most_steps:
            options["limit_train_batches"] = most_steps * options["accumulate_grad_batches"]
        # Under SLURM, Lightning continues from any hpc_ckpt file in this folder, which must be this run's own.
        return lightning.Trainer(**options, default_root_dir=log_dir)

    recipe["pl"] = SimpleNamespace(**vars(lightning) | {"Trainer": trainer})
