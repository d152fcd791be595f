"""Pretraining for the stock recipe, and putting the result in the place of its CRNN."""

import argparse
import functools
from pathlib import Path
from typing import Any

import torch

from pmam_plugin import pipeline
from pmam_plugin.audio.cache import default_cache_dir
from pmam_plugin.config import Config, load_config
from pmam_plugin.corpus.data_file import DataFile
from pmam_plugin.corpus.reading import load_corpus
from pmam_plugin.corpus.roles import SPLIT_KINDS, kind_of
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.host.datasets import ConvertedAudio
from pmam_plugin.host.model import StockModel
from pmam_plugin.host.trainer import pmam_trainer
from pmam_plugin.models.checkpoints import read_checkpoint
from pmam_plugin.models.macs import count_macs
from pmam_plugin.models.pmam import Pmam, PmamTrunk
from pmam_plugin.models.storage import build_model, describe_model, load_trunk

Tree = dict[str, Any]


def take_over(recipe: Tree, stock: Tree, arguments: argparse.Namespace, preset: str, overrides: list[str]) -> None:
    """`recipe` is the namespace of the stock train_pretrained.py, and `stock` its config. Both are changed."""
    inherited = [f"seed={stock['training']['seed'] or 0}", f"runtime.gpus={arguments.gpus}"]
    config = load_config(preset, [*inherited, *overrides], fast_dev_run=arguments.fast_dev_run)
    if config.model.architecture != "pmam":
        raise InputError(f"{preset}: is not a PMAM model. Train it with `pmam run` or recipes/dcase2024_pmam.")
    testing = arguments.eval_from_checkpoint or arguments.test_from_checkpoint
    splits = (
        ["eval"]
        if arguments.eval_from_checkpoint
        else ["test", "maestro_test"]
        if testing
        else [name for name, kind in SPLIT_KINDS.items() if kind.prefix and kind.role != "submission"]
    )
    _use_original_audio(recipe, stock, Path(arguments.conf_file), splits)

    classes = recipe["get_encoder"](stock).labels
    if checkpoint := testing or arguments.resume_from_checkpoint:
        config, model = _rebuild(checkpoint, config)
    else:
        out = Path(arguments.log_dir) / "pmam"
        pipeline.run(config, arguments.conf_file, out, pretrain_only=True)
        torch.manual_seed(config.seed)
        trunk = load_trunk(out / "trunk")
        if not isinstance(trunk, PmamTrunk):
            raise InputError(f"{config.start_from}: is not a PMAM run.")
        model = Pmam(trunk, classes)
    stock["pmam"] = {"config": config.model_dump(mode="json"), "model": describe_model(model)}
    adopt_frame_rate(stock, model.trunk)

    rate, cache = model.trunk.grid.sample_rate, config.runtime.cache_dir or default_cache_dir()
    for name in ("StronglyAnnotatedSet", "WeakSet", "UnlabeledSet"):
        recipe[name] = functools.partial(ConvertedAudio, recipe[name], rate, cache)
    if model.trunk.embedding_source != "files":
        recipe["get_embeddings_name"] = lambda *_: None
    macs = f"{count_macs(model) / 1e9:.3f}G"
    recipe["calculate_macs"] = lambda *_: (macs, None)
    recipe["CRNN"] = lambda **_: StockModel(model.train(), config.decode, config.runtime.precision)
    recipe["SEDTask4"] = pmam_trainer(recipe["SEDTask4"], config)


def _use_original_audio(recipe: Tree, stock: Tree, conf_file: Path, splits: list[str]) -> None:
    data, paths = DataFile(conf_file), stock["data"]
    for found in load_corpus(conf_file, only=splits).splits.values():
        if found.missing:
            raise InputError(
                f"{found.source.labels}: the baseline's trainer cannot leave clips out, and {len(found.missing)} have "
                f"no audio: {some_of(found.missing)}. Remove their rows, or use recipes/dcase2024_pmam."
            )
    for split in splits:
        prefix, source = kind_of(split).prefix, data.source(split)
        if source is None:
            raise InputError(f"{conf_file}: the baseline's trainer needs the {prefix}_* keys.")
        paths[f"{prefix}_folder"] = str(source.folder)
        if split in ("synth_val", "test") and not source.durations:
            recipe["generate_tsv_wav_durations"](str(source.folder), paths[f"{prefix}_dur"])


def _rebuild(checkpoint: str, config: Config) -> tuple[Config, Pmam]:
    """The architecture that a checkpoint was trained with. The recipe loads the weights itself."""
    saved = read_checkpoint(checkpoint)["hyper_parameters"].get("pmam")
    if saved is None:
        raise InputError(f"{checkpoint}: was not trained with --pmam.")
    model = build_model(saved["model"])
    assert isinstance(model, Pmam)
    return Config.model_validate(saved["config"]).model_copy(update={"runtime": config.runtime}), model


def adopt_frame_rate(stock: Tree, trunk: PmamTrunk) -> None:
    """The recipe encodes labels on its own frame grid, and gives median lengths in frames."""
    data, features, grid = stock["data"], stock["feats"], trunk.grid
    stock_frame = features["hop_length"] * data["net_subsample"] / data["fs"]
    stock["net"]["median_filter"] = [
        grid.frames_in(n * stock_frame) // 2 * 2 + 1 for n in stock["net"]["median_filter"]
    ]
    data["fs"], data["net_subsample"], features["hop_length"] = grid.sample_rate, 1, grid.hop
    stock["scaler"]["statistic"] = "instance"  # PMAM has its own scaling, so a pass over the data would be wasted
