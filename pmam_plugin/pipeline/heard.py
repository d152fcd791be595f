"""What a model has heard, so that it is never scored on the clips that it learned from."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from pmam_plugin.corpus.contents import Recording
from pmam_plugin.corpus.copies import AudioSetExcerpt, audioset_excerpt
from pmam_plugin.corpus.roles import kind_of
from pmam_plugin.errors import InputError
from pmam_plugin.files import describing, read_versioned
from pmam_plugin.pipeline.converting import convert_audio
from pmam_plugin.pipeline.run_context import RunContext
from pmam_plugin.pipeline.stages import Facts

log = logging.getLogger(__name__)

HEARD = "heard.json"
HEARD_FORMAT = 1
Use = Literal["trained", "validated", "unlabelled"]
# A model may be tuned again on the clips that it was validated on, but not tested on them.
_SPOILED_BY: dict[str, set[Use]] = {"validation": {"trained"}, "test": {"trained", "validated"}}


class Hearing(NamedTuple):
    """Some recordings, and what a model did with them. It holds no path and no sound."""

    use: Use
    sample_rate: int
    digests: list[str]  # of the audio, converted to that sample rate
    audioset_names: list[str]  # which also give away another download of the same seconds


class Unheard(NamedTuple):
    """A run less the held-out clips whose labels a model knows, and by split what was found."""

    run: RunContext
    overlap: Facts


def hearing_of(run: RunContext, use: Use, splits: Iterable[str]) -> Hearing:
    """That use of those splits, in this run."""
    recordings = [recording for name in run.present(splits) for recording in run.corpus.splits[name].recordings]
    digests = sorted({run.audio[recording.path].digest for recording in recordings})
    names = sorted({recording.path.stem for recording in recordings if audioset_excerpt(recording.path.name)})
    return Hearing(use, run.grid.sample_rate, digests, names)


def finetuning_hearings(run: RunContext) -> list[Hearing]:
    """What a model that this run trains has heard of its corpus."""
    labelled = [name for name in run.corpus.with_role("training") if kind_of(name).labelling != "none"]
    return [
        hearing_of(run, "trained", labelled),
        hearing_of(run, "unlabelled", ["unlabeled"]),
        hearing_of(run, "validated", run.corpus.validation_splits),
    ]


def heard_file_content(hearings: Iterable[Hearing]) -> Facts:
    """For `HEARD`, in a model's or a trunk's folder."""
    distinct = {repr(hearing): hearing for hearing in hearings if hearing.digests}
    return {"format": HEARD_FORMAT, "hearings": [hearing._asdict() for hearing in distinct.values()]}


def read_hearings(folder: Path) -> list[Hearing]:
    """Those of the model or trunk in that folder."""
    if not (folder / HEARD).exists():
        log.warning("%s does not say what it has heard, so its scores are honest only if it never heard these.", folder)
        return []
    with describing(folder / HEARD):
        return [Hearing(**entry) for entry in read_versioned(folder / HEARD, HEARD_FORMAT)["hearings"]]


def without_heard(run: RunContext, hearings: Sequence[Hearing]) -> Unheard:
    """Leave out the validation and test clips whose labels were used. Those heard without labels are only named."""
    splits = {name: split for name, split in run.corpus.splits.items() if kind_of(name).role in _SPOILED_BY}
    uses = _uses_by_path(replace(run, corpus=replace(run.corpus, splits=splits)), hearings)
    spoiled: dict[str, list[Recording]] = {}
    overlap = {}
    for name, split in splits.items():
        spoiling = _SPOILED_BY[kind_of(name).role]
        spoiled[name] = [recording for recording in split.recordings if uses[recording.path] & spoiling]
        overheard = [r.id for r in split.recordings if "unlabelled" in uses[r.path] and not uses[r.path] & spoiling]
        if len(spoiled[name]) == len(split.recordings):
            raise InputError(f"{split.source.folder}: the model learned from every {name} clip, so none can be scored.")
        if spoiled[name]:
            log.warning("%s: %d clips are left out, as the model learned from their labels.", name, len(spoiled[name]))
        if overheard:
            log.warning("%s: the model has heard %d of the clips, without their labels.", name, len(overheard))
        if spoiled[name] or overheard:
            overlap[name] = {"left_out": [recording.id for recording in spoiled[name]], "pretrained_on": overheard}
    return Unheard(replace(run, corpus=run.corpus.without(spoiled)), overlap)


def _uses_by_path(run: RunContext, hearings: Sequence[Hearing]) -> dict[Path, set[Use]]:
    paths = [recording.path for split in run.corpus.splits.values() for recording in split.recordings]
    other_rates = sorted({hearing.sample_rate for hearing in hearings} - {run.grid.sample_rate})
    audio = {run.grid.sample_rate: run.audio} | {
        rate: convert_audio(run.corpus, rate, run.cluster) for rate in other_rates
    }
    uses: dict[Path, set[Use]] = {path: set() for path in paths}
    for hearing in hearings:
        digests = set(hearing.digests)
        by_video = _by_video(hearing.audioset_names)
        for path in paths:
            excerpt = audioset_excerpt(path.name)
            is_named = excerpt is not None and any(map(excerpt.overlaps, by_video.get(excerpt.video, ())))
            if is_named or audio[hearing.sample_rate][path].digest in digests:
                uses[path].add(hearing.use)
    return uses


def _by_video(names: Iterable[str]) -> dict[str, list[AudioSetExcerpt]]:
    excerpts = defaultdict(list)
    for excerpt in filter(None, map(audioset_excerpt, names)):
        excerpts[excerpt.video].append(excerpt)
    return excerpts
