"""Guarding against test leakage: a record of the audio that a model has used, so that it is never scored on it."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from pmam_plugin.corpus.corpus import Recording
from pmam_plugin.corpus.duplicates import AudioSetExcerpt, audioset_excerpt
from pmam_plugin.corpus.splits import kind_of
from pmam_plugin.errors import InputError
from pmam_plugin.files import describing, read_versioned
from pmam_plugin.pipeline.context import RunContext, convert_audio
from pmam_plugin.pipeline.store.stage import Facts

log = logging.getLogger(__name__)

DATA_USE = "heard.json"
DATA_USE_FORMAT = 1
_KEYS = ("use", "sample_rate", "digests", "audioset_names")  # of a `DataUse` in that file
Purpose = Literal["trained", "validated", "unlabelled"]
# A model may be tuned again on the clips that it was validated on, but not tested on them.
_SPOILED_BY: dict[str, set[Purpose]] = {"validation": {"trained"}, "test": {"trained", "validated"}}


class DataUse(NamedTuple):
    """Some recordings, and what a model did with them. It holds no path and no sound."""

    purpose: Purpose
    sample_rate: int
    digests: list[str]  # of the audio, converted to that sample rate
    audioset_names: list[str]  # which also give away another download of the same seconds


class Screened(NamedTuple):
    """A run less the held-out clips whose labels a model knows, and by split what was found."""

    run: RunContext
    overlap: Facts


def data_use(run: RunContext, purpose: Purpose, splits: Iterable[str]) -> DataUse:
    """That use of those splits, in this run."""
    recordings = [recording for name in run.present(splits) for recording in run.corpus.splits[name].recordings]
    digests = sorted({run.audio[recording.path].digest for recording in recordings})
    names = sorted({recording.path.stem for recording in recordings if audioset_excerpt(recording.path.name)})
    return DataUse(purpose, run.grid.sample_rate, digests, names)


def finetuning_uses(run: RunContext) -> list[DataUse]:
    """What a model that this run trains does with its corpus."""
    labelled = [name for name in run.corpus.with_role("training") if kind_of(name).labelling != "none"]
    return [
        data_use(run, "trained", labelled),
        data_use(run, "unlabelled", ["unlabeled"]),
        data_use(run, "validated", run.corpus.validation_splits),
    ]


def data_use_record(uses: Iterable[DataUse]) -> Facts:
    """For `DATA_USE`, in a model's or a trunk's folder."""
    distinct = {repr(use): use for use in uses if use.digests}
    return {"format": DATA_USE_FORMAT, "hearings": [dict(zip(_KEYS, use, strict=True)) for use in distinct.values()]}


def read_data_use(folder: Path) -> list[DataUse]:
    """Those of the model or trunk in that folder."""
    if not (folder / DATA_USE).exists():
        log.warning("%s does not record its training audio, so its scores hold only if that had none of these.", folder)
        return []
    with describing(folder / DATA_USE):
        return [
            DataUse(*(entry[key] for key in _KEYS))
            for entry in read_versioned(folder / DATA_USE, DATA_USE_FORMAT)["hearings"]
        ]


def without_leaks(run: RunContext, uses: Sequence[DataUse]) -> Screened:
    """Leave out the validation and test clips whose labels were used. Those used without labels are only named."""
    splits = {name: split for name, split in run.corpus.splits.items() if kind_of(name).role in _SPOILED_BY}
    purposes = _purposes_by_path(replace(run, corpus=replace(run.corpus, splits=splits)), uses)
    spoiled: dict[str, list[Recording]] = {}
    overlap = {}
    for name, split in splits.items():
        spoiling = _SPOILED_BY[kind_of(name).role]
        spoiled[name] = [recording for recording in split.recordings if purposes[recording.path] & spoiling]
        pretrained_on = [
            r.id for r in split.recordings if "unlabelled" in purposes[r.path] and not purposes[r.path] & spoiling
        ]
        if len(spoiled[name]) == len(split.recordings):
            raise InputError(f"{split.source.folder}: the model learned from every {name} clip, so none can be scored.")
        if spoiled[name]:
            log.warning("%s: %d clips are left out, as the model learned from their labels.", name, len(spoiled[name]))
        if pretrained_on:
            log.warning("%s: the model was trained on %d of the clips, without their labels.", name, len(pretrained_on))
        if spoiled[name] or pretrained_on:
            overlap[name] = {"left_out": [recording.id for recording in spoiled[name]], "pretrained_on": pretrained_on}
    return Screened(replace(run, corpus=run.corpus.without(spoiled)), overlap)


def _purposes_by_path(run: RunContext, uses: Sequence[DataUse]) -> dict[Path, set[Purpose]]:
    paths = [recording.path for split in run.corpus.splits.values() for recording in split.recordings]
    other_rates = sorted({use.sample_rate for use in uses} - {run.grid.sample_rate})
    audio = {run.grid.sample_rate: run.audio} | {
        rate: convert_audio(run.corpus, rate, run.cluster) for rate in other_rates
    }
    purposes: dict[Path, set[Purpose]] = {path: set() for path in paths}
    for use in uses:
        digests = set(use.digests)
        by_video = _by_video(use.audioset_names)
        for path in paths:
            excerpt = audioset_excerpt(path.name)
            is_named = excerpt is not None and any(map(excerpt.overlaps, by_video.get(excerpt.video, ())))
            if is_named or audio[use.sample_rate][path].digest in digests:
                purposes[path].add(use.purpose)
    return purposes


def _by_video(names: Iterable[str]) -> dict[str, list[AudioSetExcerpt]]:
    excerpts = defaultdict(list)
    for excerpt in filter(None, map(audioset_excerpt, names)):
        excerpts[excerpt.video].append(excerpt)
    return excerpts
