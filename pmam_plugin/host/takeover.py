"""Preparing a run of the stock recipe that has our flags: its settings, its pretraining, its lists and its folder."""

import copy
import logging
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import yaml

from pmam_plugin import pipeline
from pmam_plugin.config import Config, load_config
from pmam_plugin.config.common import Tree
from pmam_plugin.config.loading import with_defaults
from pmam_plugin.corpus.corpus import Corpus
from pmam_plugin.corpus.data_file import DataFile
from pmam_plugin.corpus.splits import TEST_SPLITS
from pmam_plugin.errors import InputError
from pmam_plugin.files import TRUNK, fingerprint, write_text
from pmam_plugin.host import datasets, settings
from pmam_plugin.host.energy import STOCK_COUNTRY, count_all_energy, pretraining_energy
from pmam_plugin.host.saved_run import SavedRun
from pmam_plugin.host.trainer import adopt_frame_rate, swap_in_pmam
from pmam_plugin.host.version_folder import VersionFolder
from pmam_plugin.models.building import add_heads
from pmam_plugin.models.pmam import Pmam
from pmam_plugin.models.storage import build_model, describe_model, load_trunk
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.store.leakage import data_use_record, finetuning_uses, read_data_use
from pmam_plugin.pipeline.store.stage import RunFolder
from pmam_plugin.training.cluster.processes import Cluster
from pmam_plugin.training.cluster.slurm import requeueing

log = logging.getLogger(__name__)

PRETRAINING = "pmam"  # its folder, in the log folder


class _Command(NamedTuple):
    """What the user asked for."""

    flags: Namespace
    """Ours, and the recipe's paths as they were given."""
    arguments: Namespace
    """The recipe's, which it reads when we are done."""
    stock: Tree
    """The stock config."""
    uses_checkpoints_config: bool
    """Whether that is a checkpoint's own, as no --conf_file was given."""

    @property
    def log_dir(self) -> Path:
        return Path(self.arguments.log_dir)

    @property
    def trains(self) -> bool:
        return not (self.arguments.test_from_checkpoint or self.arguments.eval_from_checkpoint)


class _PmamStart(NamedTuple):
    """What the stock trainer is given in place of its CRNN."""

    config: Config
    model: Pmam


def take_over(
    prepare_run: Any, argv: Sequence[str], flags: Namespace, saved: SavedRun | None, *, has_pmam: bool
) -> tuple[Any, ...]:
    """Do what the recipe's `prepare_run` does, and change the recipe's module to suit our flags.

    Args:
        prepare_run: That function.
        argv: Its arguments.
        flags: Ours, with the recipe's paths as they were given.
        saved: The checkpoint that they name.
        has_pmam: Whether PMAM takes the CRNN's place. Otherwise only the lists are cleaned.
    """
    recipe = prepare_run.__globals__
    uses_checkpoints_config = bool(saved and not flags.conf_file)
    with requeueing(is_main=True), tempfile.TemporaryDirectory() as scratch:
        if saved and uses_checkpoints_config:
            conf_file = Path(scratch, f"config-of-{saved.path.name}.yaml")
            write_text(conf_file, yaml.safe_dump(saved.stock_config()))
            argv = [*argv, "--conf_file", str(conf_file)]
        no_16_khz_copy = {"resample_data_generate_durations": lambda *_: None}
        with mock.patch.dict(recipe, no_16_khz_copy if has_pmam else {}):
            stock, arguments, *rest = prepare_run(argv)
        stock = _prepare(recipe, _Command(flags, arguments, stock, uses_checkpoints_config), saved, has_pmam)
    return stock, arguments, *rest


def _prepare(recipe: Tree, command: _Command, saved: SavedRun | None, has_pmam: bool) -> Tree:
    """Returns the stock config to train or test with."""
    arguments = command.arguments
    if saved and command.trains:
        _keep_the_runs_flags(command, saved)
    config = _our_settings(command, saved) if has_pmam else None
    identity = fingerprint(arguments.resume_from_checkpoint or _describe(command, config))
    folder = _folder_to_continue(command, saved, identity) if command.trains else None
    if folder and (checkpoint := folder.checkpoint_of(identity)):
        arguments.resume_from_checkpoint = str(checkpoint)
        saved = SavedRun.read(checkpoint)

    corpus = _read_corpus(command)
    start = _pmam_start(recipe, command, config, saved) if config else None
    stock = _stock_config(command, start, saved)
    record = dict(saved.record) if saved else {}
    if command.trains:
        corpus = _training_corpus(command, corpus, start, record)
        _record_lists(stock, corpus, saved)
        given_paths = DataFile(Path(arguments.conf_file)).portable()["data"]
        record["data"] = {key: path for key, path in given_paths.items() if isinstance(path, str)}
        if config and (config.start_from or config.pretrain.iterations) and "energy" not in record:
            record["energy"] = pretraining_energy(config.start_from or command.log_dir / PRETRAINING)

    folder = folder or VersionFolder.new(command.log_dir)
    if command.trains:
        folder.record_command(identity)
    country = config.runtime.energy_country if config else None
    count_all_energy(recipe, folder.path, record.pop("energy", ""), country or STOCK_COUNTRY)
    if start:
        has_our_schedule = saved.has_our_schedule if saved else stock["pmam"]["has_our_schedule"]
        datasets.use_original_audio(recipe, stock, corpus, start.config.runtime.cache_dir)
        swap_in_pmam(recipe, start.model, start.config, has_our_schedule, record.get("data_use"))
    datasets.use_cleaned_lists(recipe, stock, corpus, folder.path)
    folder.use_in(recipe, record, settings.steps_per_epoch(config) if config else None)
    return stock


def _keep_the_runs_flags(command: _Command, saved: SavedRun) -> None:
    """A run that is resumed stays in its log folder, unless another is given, and stays a trial or a real run."""
    arguments = command.arguments
    if not command.flags.log_dir:
        folder = VersionFolder.holding(saved.path)
        arguments.log_dir = str(folder.path.parent) if folder else saved.stock.get("log_dir", arguments.log_dir)
    if arguments.fast_dev_run and saved.record and not saved.stock.get("fast_dev_run"):
        raise InputError(f"{saved.path}: was not trained with --fast_dev_run, so it cannot go on with it.")
    arguments.fast_dev_run |= saved.stock.get("fast_dev_run", False)


def _our_settings(command: _Command, saved: SavedRun | None) -> Config:
    flags, arguments = command.flags, command.arguments
    preset = flags.pmam or "pmam"
    overrides = [*flags.pmam_set, f"start_from={flags.pmam_from}"] if flags.pmam_from else flags.pmam_set
    is_trial = saved.config.max_clips is not None if saved else arguments.fast_dev_run
    given = load_config(preset, overrides, fast_dev_run=is_trial)
    if given.model.architecture != "pmam":
        raise InputError(f"{preset}: is not a PMAM model. Train it with `pmam run` or recipes/dcase2024_pmam.")
    if arguments.gpus not in ("0", "1") or (given.runtime.gpus or 0) > 1:
        raise InputError("The baseline's trainer takes one GPU at most. For more, use recipes/dcase2024_pmam.")
    inherited = {"seed": command.stock["training"]["seed"] or 0, "runtime.gpus": int(arguments.gpus)}
    given = with_defaults(given, inherited, arguments.conf_file)
    if given.runtime.gpus != inherited["runtime.gpus"]:
        raise InputError(f"runtime.gpus={given.runtime.gpus} does not agree with --gpus {arguments.gpus}.")
    settings.refuse_what_would_be_ignored(given)
    return saved.config_with(given, names_preset=bool(flags.pmam)) if saved else given


def _describe(command: _Command, config: Config | None) -> list[object]:
    """All that decides how a new run is trained."""
    return [command.stock, command.arguments.fast_dev_run, config and config.model_dump(mode="json")]


def _folder_to_continue(command: _Command, saved: SavedRun | None, identity: str) -> VersionFolder | None:
    """That of this command's earlier attempt, or of the unfinished run that it resumes."""
    if folder := VersionFolder.of_earlier_attempt(command.log_dir, identity):
        if folder.is_finished:  # a job that trains several seeds goes on to the next
            log.info("%s: this job finished that run before it was requeued.", folder.path)
            raise SystemExit(0)
        return folder
    folder = VersionFolder.holding(saved.path) if saved else None
    if folder and folder.path.parent.resolve() == command.log_dir.resolve() and not folder.is_finished:
        return folder
    return None


def _read_corpus(command: _Command) -> Corpus:
    arguments = command.arguments
    splits = datasets.ALL_SPLITS if command.trains else ["eval"] if arguments.eval_from_checkpoint else TEST_SPLITS
    try:
        return datasets.read_stock_corpus(Path(arguments.conf_file), splits)
    except InputError as error:
        if command.uses_checkpoints_config:
            raise InputError(f"{error}\nIf the checkpoint's data has moved, give --conf_file.") from error
        raise


def _pmam_start(recipe: Tree, command: _Command, config: Config, saved: SavedRun | None) -> _PmamStart:
    """The pretrained model with new classifiers, or a checkpoint's architecture, whose weights the recipe loads."""
    if saved:
        model = build_model(saved.stock["pmam"]["model"])
    else:
        trial = command.arguments.fast_dev_run
        settings.adapted_training(command.stock["training"], config, fast_dev_run=trial)  # to refuse before pretraining
        out = command.log_dir / PRETRAINING
        measured = with_defaults(config, {"runtime.energy_country": STOCK_COUNTRY})
        pipeline.run(measured, command.arguments.conf_file, out, pretrain_only=True)
        recipe["pl"].seed_everything(config.seed, workers=True)  # the recipe takes a seed of 0 for none
        classes = recipe["get_encoder"](command.stock).labels
        model = add_heads(load_trunk(out / TRUNK), classes, frame_bias=config.finetune.classifier_bias)
    if not isinstance(model, Pmam):
        raise InputError(f"{config.start_from}: is not a PMAM run.")
    return _PmamStart(config, model)


def _stock_config(command: _Command, start: _PmamStart | None, saved: SavedRun | None) -> Tree:
    """The given one with our settings in it, or a checkpoint's own with the given one's data."""
    arguments, given = command.arguments, command.stock
    is_given = command.trains and not command.uses_checkpoints_config
    stock = copy.deepcopy(given)
    if start:
        adopt_frame_rate(stock, start.model.trunk)
        if is_given:
            trial = arguments.fast_dev_run
            stock["training"] = settings.adapted_training(given["training"], start.config, fast_dev_run=trial)
    if saved:
        if is_given:
            saved.refuse_changes(given, stock, arguments.conf_file)
        stock = saved.on_the_data_of(stock)
    else:
        stock |= {"fast_dev_run": True} if arguments.fast_dev_run else {}
        if start:
            stock["pmam"] = {
                "config": start.config.model_dump(mode="json"),
                "by_hand": sorted(start.config.by_hand),
                "model": describe_model(start.model),
                "has_our_schedule": settings.follows_our_schedule(given["training"], start.config),
            }
    if start:
        settings.adapt_loading(stock, start.config, evaluation=bool(arguments.eval_from_checkpoint))
    return stock


def _training_corpus(command: _Command, corpus: Corpus, start: _PmamStart | None, record: Tree) -> Corpus:
    """Without copies of held-out clips. For PMAM, `record` gets what its model will have been trained on."""
    if not start:
        return datasets.without_copies(corpus)
    config = start.config
    pretraining = RunFolder(command.log_dir / PRETRAINING, Cluster(config.runtime), config.seed)
    run = RunContext.open(config, pretraining, corpus, start.model.trunk)
    corpus = datasets.without_copies(corpus, run.audio)
    if "data_use" not in record:
        uses = [*read_data_use(pretraining.path / TRUNK), *finetuning_uses(replace(run, corpus=corpus))]
        record["data_use"] = data_use_record(uses)
    return corpus


def _record_lists(stock: Tree, corpus: Corpus, saved: SavedRun | None) -> None:
    """Put a fingerprint of the training data into the stock config. A run can go on only with the same."""
    lists = datasets.training_fingerprint(corpus)
    if saved and stock.get("clean_lists", lists) != lists:
        raise InputError(f"{saved.path}: was trained on other clips or labels than these, so it cannot go on.")
    if saved and not (saved.has_pmam or saved.has_clean_lists) and datasets.leaves_rows_out(corpus):
        raise InputError(f"{saved.path}: was not trained with --clean_lists, so it cannot go on with it.")
    stock["clean_lists"] = lists
