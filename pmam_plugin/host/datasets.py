"""The stock trainer's data: lists without absent, excluded and held-out clips, and audio at the backbone's rate."""

import logging
import sys
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import pandas as pd
import torch
from torch.utils.data import Dataset, Subset

from pmam_plugin.audio.cache import CachedAudio, cached_audio
from pmam_plugin.audio.identity import default_cache_dir
from pmam_plugin.config.common import Tree
from pmam_plugin.corpus.corpus import Corpus
from pmam_plugin.corpus.data_file import DataFile
from pmam_plugin.corpus.duplicates import find_copies
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.corpus.splits import SPLIT_KINDS, kind_of
from pmam_plugin.errors import InputError
from pmam_plugin.files import content_fingerprint, fingerprint, write_text
from pmam_plugin.report.scored_folders import LISTS

log = logging.getLogger(__name__)

ALL_SPLITS = [name for name, kind in SPLIT_KINDS.items() if kind.prefix and kind.role != "submission"]
_WITH_DURATIONS = ("synth_val", "test")  # MAESTRO's durations are those of whole recordings


def read_stock_corpus(conf_file: Path, splits: Sequence[str]) -> Corpus:
    """Those splits of a stock config, all of which the stock trainer needs."""
    data = DataFile(conf_file)
    if relabelling := sorted(data.options.model_fields_set & {"only_classes", "merge_classes", "columns"}):
        raise InputError(
            f"{conf_file}: the baseline's trainer reads the labels itself, so it cannot use {relabelling[0]}."
        )
    if absent := [split for split in splits if data.source(split) is None]:
        raise InputError(f"{conf_file}: the baseline's trainer needs the {kind_of(absent[0]).prefix}_* keys.")
    return load_corpus(conf_file, only=splits)


def without_copies(corpus: Corpus, converted: Mapping[Path, CachedAudio] | None = None) -> Corpus:
    """As our own trainer would take it."""
    return corpus.without(find_copies(corpus, converted))


def training_fingerprint(corpus: Corpus) -> str:
    """Of the clips and the labels that are trained and validated on, wherever their files are."""
    kept = {name: clips for name, clips in _kept_clips(corpus).items() if kind_of(name).role != "test"}
    tables = [corpus.splits[name].source.labels for name in sorted(kept)]
    return fingerprint(
        {name: sorted(clips) for name, clips in kept.items()}, [content_fingerprint(table) for table in tables if table]
    )


def leaves_rows_out(corpus: Corpus) -> bool:
    """Whether cleaning changes a list of labels."""
    tables = ((corpus.splits[name].source.labels, clips) for name, clips in _kept_clips(corpus).items())
    return not all(_is_kept(_read_rows(table), clips).all() for table, clips in tables if table)


def use_cleaned_lists(recipe: Tree, stock: Tree, corpus: Corpus, folder: Path) -> None:
    """Make the recipe read only the recordings of `corpus`. Each list that changes is written under `folder`."""
    data = stock["data"]
    for name, kept in _kept_clips(corpus).items():
        prefix, labels = kind_of(name).prefix, corpus.splits[name].source.labels
        if labels is None:
            recipe["UnlabeledSet"] = partial(_unlabelled_set, recipe["UnlabeledSet"], data["unlabeled_folder"], kept)
            continue
        tables = {f"{prefix}_tsv": labels}
        if name in _WITH_DURATIONS:
            tables[f"{prefix}_dur"] = Path(data[f"{prefix}_dur"])
        for key, table in tables.items():
            data[key] = str(_filtered(table, kept, folder / LISTS / f"{key}.tsv").absolute())


def _kept_clips(corpus: Corpus) -> dict[str, set[str]]:
    """By the recipe's lists."""
    kept = {name: {recording.path.stem for recording in split.recordings} for name, split in corpus.splits.items()}
    if "maestro" in kept:  # the recipe holds out its own part of that list
        kept["maestro"] |= kept.get("maestro_val", set())
    return {name: clips for name, clips in kept.items() if name in ALL_SPLITS}


def _read_rows(table: Path) -> pd.DataFrame:
    rows = pd.read_csv(table, sep="\t", dtype=str, keep_default_na=False)
    if "filename" not in rows:
        raise InputError(f"{table}: the baseline's trainer reads only tab-separated tables with a filename column.")
    return rows


def _is_kept(rows: pd.DataFrame, kept: Collection[str]) -> pd.Series:
    return rows["filename"].map(lambda name: Path(name).stem in kept)


def _filtered(table: Path, kept: Collection[str], copy: Path) -> Path:
    """The table itself if all its clips are kept. The other rows stay as they are, and in their order."""
    rows = _read_rows(table)
    is_kept = _is_kept(rows, kept)
    if is_kept.all():
        return table
    write_text(copy, rows[is_kept].to_csv(sep="\t", index=False, lineterminator="\n"))
    log.info("%s: %d clips are left out. The rest is in %s", table, rows["filename"][~is_kept].nunique(), copy)
    return copy


def _unlabelled_set(
    make_set: Any, training_folder: str, kept: Collection[str], folder: str, *args: Any, **kwargs: Any
) -> Dataset[Any]:
    """The recipe lists this folder itself, and uses the same class for the evaluation set."""
    clips = make_set(folder, *args, **kwargs)
    if folder != training_folder:
        return clips
    return Subset(clips, [number for number, path in enumerate(clips.examples) if Path(path).stem in kept])


def use_original_audio(recipe: Tree, stock: Tree, corpus: Corpus, cache: Path | None) -> None:
    """Make the recipe read the original files, through our cache and at the stock config's sample rate."""
    data = stock["data"]
    for name in corpus.splits.keys() & {*ALL_SPLITS, "eval"}:
        prefix, source = kind_of(name).prefix, corpus.splits[name].source
        data[f"{prefix}_folder"] = str(source.folder)
        if source.durations:
            data[f"{prefix}_dur"] = str(source.durations)
        elif name in _WITH_DURATIONS:
            recipe["generate_tsv_wav_durations"](str(source.folder), data[f"{prefix}_dur"])
    for name in ("StronglyAnnotatedSet", "WeakSet", "UnlabeledSet"):
        recipe[name] = partial(ConvertedAudio, recipe[name], data["fs"], cache or default_cache_dir(), corpus.channel)


class ConvertedAudio(Dataset[Any]):
    """The stock datasets take every file to be at their own rate, whatever it is."""

    def __init__(
        self, stock_class: Any, sample_rate: int, cache: Path, channel: int | None, *args: Any, **kwargs: Any
    ) -> None:
        self.stock = stock_class(*args, fs=sample_rate, **kwargs)
        self.examples = self.stock.examples
        self.sample_rate = sample_rate
        self.cache = cache
        self.channel = channel

    def __len__(self) -> int:
        return len(self.stock)

    def __getitem__(self, index: int) -> Any:
        # Swapped for each item, so that it also holds in data workers that were spawned instead of forked.
        with mock.patch.object(
            sys.modules[type(self.stock).__module__], "torchaudio", SimpleNamespace(load=self._load)
        ):
            return self.stock[index]

    def _load(self, path: str) -> tuple[torch.Tensor, int]:
        audio = cached_audio(Path(path), self.sample_rate, self.cache, channel=self.channel)
        return torch.from_numpy(audio.read(0, audio.samples))[None], self.sample_rate
