"""The baseline's `data:` block: where each split's files are."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pmam_plugin.config.loading import read_yaml
from pmam_plugin.errors import InputError, suggestion

Labelling = Literal["strong", "weak", "none"]

# Our name for each split: the prefix of its keys, and its kind of labels.
SPLITS: dict[str, tuple[str, Labelling]] = {
    "strong": ("strong", "strong"),
    "synth": ("synth", "strong"),
    "weak": ("weak", "weak"),
    "unlabeled": ("unlabeled", "none"),
    "maestro": ("real_maestro_train", "strong"),
    "synth_val": ("synth_val", "strong"),
    "test": ("test", "strong"),
    "maestro_test": ("real_maestro_val", "strong"),
    "eval": ("eval", "none"),
}
TRAINING_SPLITS = ("strong", "synth", "weak", "unlabeled", "maestro")
_ENDINGS = ("folder_44k", "folder", "tsv", "dur")
_UNUSED_STOCK_KEYS = {"fs", "net_subsample", "synth_maestro_train", "synth_maestro_train_44k", "synth_maestro_tsv"}
_KEYS = {"audio_max_len", *_UNUSED_STOCK_KEYS, *(f"{key}_{end}" for key, _ in SPLITS.values() for end in _ENDINGS)}


@dataclass(frozen=True)
class Source:
    folder: Path
    labelling: Labelling
    labels: Path | None
    durations: Path | None


class DataFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        content = read_yaml(path)
        block, stored = content.get("data"), content.get("pretrained")
        if not isinstance(block, dict):
            raise InputError(f"{path}: has no 'data:' block.")
        for key in block.keys() - _KEYS:
            raise InputError(f"{path}: there is no key 'data.{key}'. {suggestion(str(key), _KEYS)}")
        self.block: dict[str, Any] = block
        self.clip_seconds = block.get("audio_max_len", 10)
        if not isinstance(self.clip_seconds, int | float) or not self.clip_seconds >= 1:
            raise InputError(f"{path}: audio_max_len must be a number of seconds, 1 or more.")
        self.embeddings: Path | None = None
        if isinstance(stored, dict) and stored.get("extracted_embeddings_dir"):
            self.embeddings = self._place(
                Path(stored["extracted_embeddings_dir"], stored.get("model") or ""), "extracted_embeddings_dir"
            )

    def source(self, split: str) -> Source | None:
        """None for a split that the file does not name."""
        prefix, labelling = SPLITS[split]
        original, resampled, labels, durations = (self._locate(f"{prefix}_{ending}") for ending in _ENDINGS)
        named = [folder for folder in (original, resampled) if folder]
        if not named and not labels:
            return None
        if not named:
            raise InputError(f"{self.path}: has {prefix}_tsv but no {prefix}_folder.")
        if labelling != "none" and not labels:
            raise InputError(f"{self.path}: names the {split} folder but no {prefix}_tsv.")
        present = [folder for folder in named if folder.is_dir() and any(folder.iterdir())]
        if not present:
            raise InputError(
                f"{self.path}: the {split} audio is not in {' or '.join(map(str, named))}. "
                f"To do without this split, remove the {prefix}_* keys."
            )
        # The baseline writes the durations file itself, so a config may name one that is not there yet.
        return Source(present[0], labelling, labels, durations if durations and durations.exists() else None)

    def _locate(self, key: str) -> Path | None:
        return self._place(Path(str(self.block[key])).expanduser(), key) if self.block.get(key) else None

    def _place(self, given: Path, key: str) -> Path:
        """A relative path starts at this file or, as in the baseline's configs, at the working directory."""
        beside = self.path.parent / given
        if beside.exists() and given.exists() and not beside.samefile(given):
            raise InputError(f"{self.path}: {key} could be {beside.resolve()} or {given.resolve()}. Write it in full.")
        return given if given.exists() else beside
