"""The folders that can be compared: our runs, the stock trainer's `version_N` folders, and folders of scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pmam_plugin.config.common import Tree, flattened
from pmam_plugin.config.loading import read_yaml
from pmam_plugin.corpus.data_file import DataFile
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.evaluation.metrics.maestro import join_chunks, recording_metrics
from pmam_plugin.evaluation.metrics.summary import Metrics
from pmam_plugin.evaluation.postprocess import Filter, postprocess
from pmam_plugin.evaluation.reference import DURATIONS, LABELS, Reference
from pmam_plugin.evaluation.score_files import read_score_folder
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.evaluation.validation import match_clips, respelled
from pmam_plugin.files import CONFIG, RESULTS, RUN_FORMAT, read_versioned
from pmam_plugin.labels.class_names import ClassNames
from pmam_plugin.labels.desed import read_durations

# In a `version_N` folder.
STOCK_CONFIG = "hparams.yaml"
FILTERED_SCORES = "metrics_test/teacher/scenario1/scores"
RAW_SCORES = "metrics_test/teacher/raw"
MAESTRO_SCORES = "metrics_test/teacher/maestro/postprocessed"
PMAM_MODEL = "pmam_model"
LISTS = "lists"

_WITHOUT_EFFECT = ("seed", "num_workers", "batch_size_val", "enable_progress_bar", "backend")  # in `training`
_BY_CLASS_SETTINGS = ("fixed", "candidates")


def is_cleaned_list(key: str, value: object) -> bool:
    """Whether that entry of a stock config's `data` block names a list that we wrote."""
    return isinstance(value, str) and Path(value).parts[-2:] == (LISTS, f"{key}.tsv")


def scored_folder(path: Path, split: str) -> "ScoredFolder":
    """The folder as the kind that it is, with its scores for that test split."""
    if (path / "stages").is_dir() or (path / RESULTS).exists():
        return OwnRun(path, split)
    if not (path / FILTERED_SCORES).is_dir():
        if (path / STOCK_CONFIG).is_file():
            raise InputError(f"{path}: has no test scores. The stock trainer has not finished its test there.")
        return ScoredFolder(path, split)
    if split != "test":
        raise InputError(f"{path}: the stock trainer scores only the split test, not {split}.")
    return StockRun(path, split)


@dataclass(frozen=True)
class ScoredFolder:
    """A folder of median-filtered scores, of which nothing else is known. The subclasses know more."""

    path: Path
    split: str

    @cached_property
    def results(self) -> dict[str, Any]:
        """What results.json holds."""
        return {}

    def seed(self) -> int | None:
        """That it was trained with."""
        return None

    def settings(self) -> Tree:
        """By dotted key, whatever shapes the result but for the seed. Empty if some of it is not known."""
        return {}

    def reference(self) -> Reference | None:
        """The labels and durations that it was scored against."""
        return None

    def scores(self, reference: Reference) -> Iterator[tuple[str, dict[str, Scores]]]:
        """Each post-processor, with its scores for the clips of `reference`."""
        yield "median", _scores_for(self.path, reference)

    def maestro_metrics(self) -> dict[str, Metrics]:
        """By post-processor."""
        return {}

    def maestro_reference(self) -> Reference | None:
        """MAESTRO's labels by chunk, if they are still where its config says."""
        return None

    def maestro_scores(self, method: str, chunks: Reference) -> dict[str, Scores]:
        """By whole recording, for a post-processor that `maestro_metrics` has."""
        raise NotImplementedError


class OwnRun(ScoredFolder):
    """A run of our own trainer."""

    @cached_property
    def results(self) -> dict[str, Any]:
        results = read_versioned(self.path / RESULTS, RUN_FORMAT) if (self.path / RESULTS).exists() else {}
        if self.split not in results:
            raise InputError(
                f"{self.path}: has no test scores. The run is not finished, or its data has no split '{self.split}'."
            )
        return results

    def seed(self) -> int | None:
        return self.results.get("config", {}).get("seed")

    def settings(self) -> Tree:
        settings = _shaping(self.results.get("config", {}))
        if settings and "training_data" in self.results:
            settings["training data"] = self.results["training_data"]
        return settings

    def reference(self) -> Reference:
        names = ClassNames.starting_with(self.results.get("classes", ()), self.path)  # one may be called Unknown
        folder = self._of_split("reference")
        return Reference.read(folder / LABELS, folder / DURATIONS, names)

    def scores(self, reference: Reference) -> Iterator[tuple[str, dict[str, Scores]]]:
        for method in self.results[self.split]:
            yield method, _scores_for(self._of_split("scores") / method, reference)

    def maestro_metrics(self) -> dict[str, Metrics]:
        return self.results.get("maestro_test", {})

    def maestro_reference(self) -> Reference | None:
        if not (self.path / CONFIG).is_file() or "data" not in read_yaml(self.path / CONFIG):
            return None
        data = DataFile(self.path / CONFIG)
        labels, durations = data.locate("real_maestro_val_tsv"), data.locate("real_maestro_val_dur")
        scored = {path.stem for path in (self.path / "scores/maestro/raw").glob("*.tsv")}
        return _maestro_reference(labels, durations).only(scored) if labels and labels.is_file() else None

    def maestro_scores(self, method: str, chunks: Reference) -> dict[str, Scores]:
        return join_chunks(_scores_for(self.path / "scores/maestro" / method, chunks), chunks.durations)

    def _of_split(self, name: str) -> Path:
        return self.path / name if self.split == "test" else self.path / name / self.split


class StockRun(ScoredFolder):
    """A `version_N` folder that has been tested."""

    @cached_property
    def config(self) -> Tree:
        """The recipe's settings, as Lightning stored them. Empty if they are not there."""
        return read_yaml(self.path / STOCK_CONFIG) if (self.path / STOCK_CONFIG).is_file() else {}

    @property
    def has_raw_scores(self) -> bool:
        """The recipe keeps only filtered ones unless it is patched."""
        return (self.path / RAW_SCORES).is_dir()

    def seed(self) -> int | None:
        return self.config.get("training", {}).get("seed")

    def settings(self) -> Tree:
        pmam = self.config.get("pmam", {})
        if not self.config or ((self.path / PMAM_MODEL).is_dir() and not pmam):
            return {}
        stock = {key: value for key, value in self.config.items() if key not in ("log_dir", "pmam")}
        stock["training"] = {
            key: value for key, value in stock.get("training", {}).items() if key not in _WITHOUT_EFFECT
        }
        data = stock.get("data", {})
        if "clean_lists" in stock:  # a fingerprint of the training data, which stands for its paths
            stock["data"] = {key: value for key, value in data.items() if not isinstance(value, str)}
        else:
            stock["data"] = {key: "cleaned" if is_cleaned_list(key, value) else value for key, value in data.items()}
        return _shaping(pmam.get("config", {}) | {"stock": stock})

    def reference(self) -> Reference | None:
        labels = self._data_file("test_tsv")
        return Reference.read(labels, self._data_file("test_dur")) if labels else None

    def scores(self, reference: Reference) -> Iterator[tuple[str, dict[str, Scores]]]:
        filtered = _scores_for(self.path / FILTERED_SCORES, reference)
        yield "median", filtered
        raw = _scores_for(self.path / RAW_SCORES, reference) if self.has_raw_scores else filtered
        yield "sebb", postprocess(raw, dict.fromkeys(reference.classes, Filter.checked("sebb")))

    def maestro_metrics(self) -> dict[str, Metrics]:
        folder = self.path / MAESTRO_SCORES
        chunks = self.maestro_reference() if folder.is_dir() else None
        return {"median": recording_metrics(read_score_folder(folder), chunks, folder)} if chunks else {}

    def maestro_reference(self) -> Reference | None:
        labels = self._data_file("real_maestro_val_tsv")
        return _maestro_reference(labels, self._data_file("real_maestro_val_dur")) if labels else None

    def maestro_scores(self, method: str, chunks: Reference) -> dict[str, Scores]:
        return read_score_folder(self.path / MAESTRO_SCORES)

    def _data_file(self, key: str) -> Path | None:
        """A file that the config's `data` names. A relative path starts in the recipe's folder, usually above this."""
        named = self.config.get("data", {}).get(key)
        if not named:
            return None
        moved_along = [self.path / LISTS / f"{key}.tsv"] if is_cleaned_list(key, named) else []
        candidates = [*moved_along, *(folder / named for folder in (*self.path.resolve().parents, Path()))]
        return next(filter(Path.is_file, candidates), None)


def _shaping(settings: Tree) -> Tree:
    return {
        key: value
        for key, value in flattened(settings, _BY_CLASS_SETTINGS)
        if key not in ("seed", "report") and not key.startswith("runtime.") and value != {}
    }


def _maestro_reference(labels: Path, durations: Path | None) -> Reference:
    """Its durations are those of whole recordings."""
    return Reference.read(labels).with_durations(read_durations(durations) if durations and durations.is_file() else {})


def _scores_for(folder: Path, reference: Reference) -> dict[str, Scores]:
    found = read_score_folder(folder)
    scores = {clip: found[name] for name, clip in match_clips(found, reference.events, folder).items()}
    if missing := sorted(reference.events.keys() - scores.keys()):
        eventless = not any(reference.events[clip] for clip in missing)
        raise InputError(
            f"{folder}: has no scores for {len(missing)} clips, so it cannot be ranked: {some_of(missing)}."
            + (" They have no events; --dcase leaves such clips out for every system." if eventless else "")
        )
    return respelled({clip: scores[clip] for clip in reference.events}, reference.classes, folder)
