"""The stock trainer's lists, without the clips that have no audio, are excluded, or are copies of held-out ones."""

import logging
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from torch.utils.data import Dataset, Subset

from pmam_plugin.audio.cache import CachedAudio
from pmam_plugin.config.common import Tree
from pmam_plugin.corpus.corpus import Corpus
from pmam_plugin.corpus.data_file import DataFile
from pmam_plugin.corpus.duplicates import find_copies
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.corpus.splits import SPLIT_KINDS, kind_of
from pmam_plugin.errors import InputError
from pmam_plugin.files import write_text

log = logging.getLogger(__name__)

LISTS = "lists"  # in the log folder
ALL_SPLITS = [name for name, kind in SPLIT_KINDS.items() if kind.prefix and kind.role != "submission"]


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


def use_cleaned_lists(recipe: Tree, stock: Tree, corpus: Corpus, log_dir: Path) -> None:
    """Make the recipe read only the recordings of `corpus`. Its namespace and its config are both changed."""
    kept = {name: {recording.path.stem for recording in split.recordings} for name, split in corpus.splits.items()}
    if "maestro" in kept:  # the recipe holds out its own part of that list
        kept["maestro"] |= kept.pop("maestro_val", set())
    for name in kept.keys() & set(ALL_SPLITS) - {"unlabeled"}:
        prefix, source = kind_of(name).prefix, corpus.splits[name].source
        tables = {f"{prefix}_tsv": source.labels}
        if name in ("synth_val", "test"):  # MAESTRO's durations are those of whole recordings
            tables[f"{prefix}_dur"] = Path(stock["data"][f"{prefix}_dur"])
        for key, table in tables.items():
            assert table
            stock["data"][key] = str(_filtered(table, kept[name], log_dir / LISTS / f"{key}.tsv").absolute())
    if "unlabeled" in kept:
        folder = stock["data"]["unlabeled_folder"]
        recipe["UnlabeledSet"] = partial(_unlabelled_set, recipe["UnlabeledSet"], folder, kept["unlabeled"])


def _filtered(table: Path, kept: Collection[str], copy: Path) -> Path:
    """The table itself if all its clips are kept. The other rows stay as they are, and in their order."""
    rows = pd.read_csv(table, sep="\t", dtype=str, keep_default_na=False)
    if "filename" not in rows:
        raise InputError(f"{table}: the baseline's trainer reads only tab-separated tables with a filename column.")
    is_kept = rows["filename"].map(lambda name: Path(name).stem in kept)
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
