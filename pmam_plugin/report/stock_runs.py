"""What the stock trainer leaves in a `version_N` folder."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pmam_plugin.config.loading import read_yaml
from pmam_plugin.evaluation.metrics.maestro import recording_metrics
from pmam_plugin.evaluation.metrics.summary import Metrics
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.score_files import read_score_folder

FILTERED_SCORES = "metrics_test/teacher/scenario1/scores"
RAW_SCORES = "metrics_test/teacher/raw"
MAESTRO_SCORES = "metrics_test/teacher/maestro/postprocessed"
CONFIG = "hparams.yaml"
PMAM_MODEL = "pmam_model"
WITHOUT_EFFECT = ("seed", "num_workers", "enable_progress_bar")  # in the config's `training`, apart from chance


@dataclass(frozen=True)
class StockRun:
    """A `version_N` folder that has been tested."""

    path: Path

    @classmethod
    def at(cls, path: Path) -> "StockRun | None":
        """None if `path` is not such a folder."""
        return cls(path) if (path / FILTERED_SCORES).is_dir() else None

    @cached_property
    def config(self) -> dict[str, Any]:
        """The recipe's settings, as Lightning stored them. Empty if they are not there."""
        return read_yaml(self.path / CONFIG) if (self.path / CONFIG).is_file() else {}

    def settings(self) -> dict[str, Any]:
        """Whatever shapes the result, but for the seed. Empty if some of it is not known."""
        pmam_config = self.path / PMAM_MODEL / "config.yaml"
        if not self.config or (pmam_config.parent.is_dir() and not pmam_config.is_file()):
            return {}
        stock = {key: value for key, value in self.config.items() if key != "log_dir"}
        stock["training"] = {
            key: value for key, value in stock.get("training", {}).items() if key not in WITHOUT_EFFECT
        }
        return (read_yaml(pmam_config) if pmam_config.is_file() else {}) | {"stock": stock}

    def data_file(self, key: str) -> Path | None:
        """A file that the config's `data` names. A relative path starts in the recipe's folder, usually above this."""
        named = self.config.get("data", {}).get(key)
        if not named:
            return None
        candidates = (folder / named for folder in (*self.path.resolve().parents, Path()))
        return next(filter(Path.is_file, candidates), None)

    def reference(self) -> Reference | None:
        """The test split's labels and durations, if they are still where the config says."""
        labels = self.data_file("test_tsv")
        return Reference.read(labels, self.data_file("test_dur")) if labels else None

    def maestro_metrics(self) -> Metrics:
        """Empty without MAESTRO's scores or labels."""
        labels, folder = self.data_file("real_maestro_val_tsv"), self.path / MAESTRO_SCORES
        if not (labels and folder.is_dir()):
            return {}
        return recording_metrics(read_score_folder(folder), Reference.read(labels), folder)
