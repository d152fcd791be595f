"""What a checkpoint of the stock trainer holds about its run, so that it is resumed and tested as it was trained."""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch

from pmam_plugin.config import Config
from pmam_plugin.config.common import Tree, flattened
from pmam_plugin.config.loading import with_defaults
from pmam_plugin.config.migration import migrated
from pmam_plugin.errors import InputError
from pmam_plugin.host.settings import STOCK_DEFAULTS, is_within, our_schedule, refuse_another_preset, refuse_changes
from pmam_plugin.models.convert.checkpoints import read_checkpoint
from pmam_plugin.report.scored_folders import is_cleaned_list

RECORD = "pmam_plugin"  # our key in a checkpoint
RECORD_FORMAT = 1
_BATCH_PARTS = "runtime.accumulate"  # the one runtime setting that is part of the schedule
# By block of the stock config, what may differ from the checkpoint's besides the paths in `data`.
_MAY_CHANGE = {
    "training": ("num_workers", "batch_size_val", "enable_progress_bar", "backend", "n_test_thresholds"),
    "pretrained": ("extracted_embeddings_dir", "model"),
}


@dataclass(frozen=True)
class SavedRun:
    """A checkpoint without its weights."""

    path: Path
    stock: Tree
    """The stock config, as the trainer had it."""
    record: Tree
    """`data`, the paths as they were given; `data_use`; and `energy`. Empty if the checkpoint has none."""

    @classmethod
    def read(cls, path: Path) -> "SavedRun":
        """None of the file is run."""
        allowed = torch.serialization.get_safe_globals()
        try:
            checkpoint = read_checkpoint(path)
        finally:  # reading withdraws the types that it allowed, and the recipe is about to load the same file
            torch.serialization.add_safe_globals(allowed)
        if not isinstance(checkpoint, dict) or "training" not in checkpoint.get("hyper_parameters", {}):
            raise InputError(f"{path}: not a checkpoint of the baseline's trainer.")
        record = checkpoint.get(RECORD, {})
        if record.get("format", RECORD_FORMAT) > RECORD_FORMAT:
            raise InputError(f"{path}: needs a newer pmam_plugin.")
        return cls(path, dict(checkpoint["hyper_parameters"]), record)

    @property
    def has_pmam(self) -> bool:
        """Whether it was trained with `--pmam`."""
        return "pmam" in self.stock

    @property
    def has_clean_lists(self) -> bool:
        """Whether it is known to have been trained on cleaned lists."""
        return "clean_lists" in self.stock or any(is_cleaned_list(*entry) for entry in self.stock["data"].items())

    @property
    def config(self) -> Config:
        """Our settings, if it was trained with `--pmam`."""
        if not self.has_pmam:
            raise InputError(f"{self.path}: was not trained with --pmam.")
        pmam = self.stock["pmam"]
        return Config.model_validate(migrated(pmam["config"], self.path) | {"by_hand": pmam.get("by_hand", [])})

    def config_with(self, given: Config, *, names_preset: bool) -> Config:
        """`config` on the machine of `given`, which is refused if it asks for another model or another training."""
        stored = self.config
        free = [key for key in given.by_hand if is_within(key, ["runtime", "embeddings"]) and key != _BATCH_PARTS]
        refuse_changes(given, stored, given.by_hand - set(free), self.path, "That cannot be changed.")
        if names_preset:
            refuse_another_preset(given, stored, stored.by_hand, self.path)
        values = {key: given.value_at(key) for key in (*free, "runtime.gpus", "runtime.cache_dir", "runtime.workers")}
        config = with_defaults(stored.model_copy(update={"by_hand": frozenset()}), values)
        return config.model_copy(update={"by_hand": stored.by_hand | set(free)})

    @property
    def has_our_schedule(self) -> bool:
        """Whether the preset's epochs and ramps hold, and not the stock config's."""
        if not self.has_pmam:
            return False
        looks_so = our_schedule(self.config).items() <= self.stock["training"].items()
        return bool(self.stock["pmam"].get("has_our_schedule", looks_so))

    def stock_config(self) -> Tree:
        """A stock config for this run, with the lists as they were before cleaning."""
        stock = copy.deepcopy(self.stock)
        stock["data"] |= self.record.get("data", {})
        if self.has_our_schedule:  # it holds the consistency weight of the last step
            stock["training"]["const_max"] = STOCK_DEFAULTS["const_max"]
        return stock

    def on_the_data_of(self, given: Tree) -> Tree:
        """`stock_config` with what may change taken from `given`: the data, the loading and the median filters."""
        stock = self.stock_config() | {"data": given["data"]}
        stock["net"]["median_filter"] = given["net"]["median_filter"]
        for block, keys in _MAY_CHANGE.items():
            stock[block] |= {key: given[block][key] for key in keys if key in given[block]}
        return stock

    def refuse_changes(self, given: Tree, adapted: Tree, conf_file: Path) -> None:
        """Refuse a stock config that would train differently. `adapted` is `given` with our settings in it."""
        trained, after = dict(flattened(self.stock_config())), dict(flattened(adapted))
        for key, value in flattened(given):
            block, _, name = key.partition(".")
            is_path = block == "data" and isinstance(value, str)
            is_ours = key == "log_dir" or (key == "training.const_max" and self.has_our_schedule)
            if is_path or is_ours or name in _MAY_CHANGE.get(block, ()) or trained.get(key) in (value, after[key]):
                continue
            raise InputError(
                f"{conf_file}: has {key}: {value}, but {self.path} was trained with {trained.get(key)}. "
                "Leave --conf_file out, and it goes on with its own settings."
            )
