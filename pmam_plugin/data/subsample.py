"""Taking only some hours of a great deal of audio that nobody has labelled."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pmam_plugin.corpus.corpus import Corpus, Recording, Split
from pmam_plugin.corpus.splits import kind_of
from pmam_plugin.data.clips import SPARE_TAIL
from pmam_plugin.labels.events import Stretch, gaps, union

log = logging.getLogger(__name__)

MOST_UNJUDGED_HOURS = 1  # in a held-out split that is scored whole
HELD_OUT_CONTEXT = 5  # seconds on either side of what was judged
EXCERPTED = ".judged"  # ends a held-out recording's ID, so that its scores are not taken for the whole file's


def cap_unlabelled(corpus: Corpus, hours: float | None, clip_seconds: float, seed: int) -> Corpus:
    """The corpus with at most `hours` of clips that have no labels, in which a short recording counts as a whole clip.

    They are those of the unlabelled recordings, and the blank ones of partly annotated training recordings. Nothing is
    decoded: a long recording keeps its chosen and its labelled clips as `excerpts`, and only those are converted.
    """
    if hours is None:
        return corpus
    capped = [r for r in corpus.recordings_with_role("training") if r.tags is None and (r.events is None or r.unjudged)]
    labelled = [_labelled_clips(recording, clip_seconds) for recording in capped]
    lengths = np.array([recording.duration / clip_seconds for recording in capped])
    wanted = max(int(hours * 3600 / clip_seconds), 1)
    if np.ceil(lengths - SPARE_TAIL).clip(min=1).sum() - sum(map(len, labelled)) <= wanted:
        return corpus
    blank = [np.setdiff1d(np.arange(max(int(length), 1)), own) for length, own in zip(lengths, labelled, strict=True)]
    chosen = _spread(np.array(list(map(len, blank))), wanted, np.random.default_rng(seed))
    shortened = {}
    for number, recording in enumerate(capped):
        kept = sorted(labelled[number] + blank[number][chosen[number]].tolist())
        shortened[recording] = _with_only_clips(recording, kept, clip_seconds)
    splits = {}
    for name, split in corpus.splits.items():
        recordings = (shortened.get(recording, recording) for recording in split.recordings)
        splits[name] = replace(split, recordings=tuple(filter(None, recordings)))
    return replace(corpus, splits={name: split for name, split in splits.items() if split.recordings})


def with_short_held_out(corpus: Corpus) -> Corpus:
    """The corpus with only the judged parts of a validation or test split that has hours which no score counts."""
    shortened = {
        name: _judged_parts(split)
        for name, split in corpus.splits.items()
        if kind_of(name).role in ("validation", "test") and _unjudged_hours(split) > MOST_UNJUDGED_HOURS
    }
    return replace(corpus, splits=corpus.splits | shortened)


def one_from_each_part(count: int, parts: int, rng: np.random.Generator) -> np.ndarray:
    """A sample of the numbers below `count` that leaves no long gap: one at random from each of its equal parts."""
    parts = min(parts, count)
    edges = np.arange(parts + 1) * count // max(parts, 1)
    return rng.integers(edges[:-1], edges[1:])


def _spread(counts: np.ndarray, wanted: int, rng: np.random.Generator) -> defaultdict[int, list[int]]:
    """By recording, the numbers of those of its `counts` clips that are chosen."""
    ends = counts.cumsum()
    places = one_from_each_part(ends[-1], wanted, rng)
    owners = np.searchsorted(ends, places, side="right")
    chosen = defaultdict(list)
    for owner, clip in zip(owners.tolist(), (places - (ends - counts)[owners]).tolist(), strict=True):
        chosen[owner].append(clip)
    return chosen


def _labelled_stretches(recording: Recording) -> list[Stretch]:
    if recording.events is None:
        return []
    return recording.judged_for_any + [(event.onset, event.offset) for event in recording.events]


def _labelled_clips(recording: Recording, clip_seconds: float) -> list[int]:
    clips: set[int] = set()
    for onset, offset in _labelled_stretches(recording):
        clips.update(range(math.floor(onset / clip_seconds), math.ceil(offset / clip_seconds)))
    return list(clips)


def _with_only_clips(recording: Recording, clips: Sequence[int], clip_seconds: float) -> Recording | None:
    if not clips:
        return None
    if recording.duration <= clip_seconds * (1 + SPARE_TAIL):
        return recording
    return _excerpted(recording, [(clip * clip_seconds, (clip + 1) * clip_seconds) for clip in clips])


def _unjudged_hours(split: Split) -> float:
    whole = [recording for recording in split.recordings if not recording.excerpts]
    return sum(offset - onset for recording in whole for onset, offset in recording.unjudged) / 3600


def _judged_parts(split: Split) -> Split:
    recordings = []
    for recording in split.recordings:
        near = [(first - HELD_OUT_CONTEXT, last + HELD_OUT_CONTEXT) for first, last in _labelled_stretches(recording)]
        if near and gaps(near, recording.duration):
            recording = replace(_excerpted(recording, union(near, recording.duration)), id=recording.id + EXCERPTED)
        recordings.append(recording)
    log.info("%s: most of its audio was not judged, so only the judged parts are scored, end to end.", split.name)
    durations = {one.id: split.durations[one.id] for one in recordings if one.id in split.durations}
    return replace(split, recordings=tuple(recordings), durations=durations)


def _excerpted(recording: Recording, excerpts: Sequence[Stretch]) -> Recording:
    """With its labels, which must lie within the excerpts, on the time of those end to end."""
    if recording.events is None:
        return replace(recording, excerpts=tuple(excerpts))
    lengths = np.diff(excerpts)[:, 0]
    joints = np.append(0, lengths.cumsum())
    new_edges = np.column_stack([joints[:-1], joints[1:]]).ravel()

    def moved(time: float) -> float:
        return round(float(np.interp(time, np.ravel(excerpts), new_edges)), 6)

    duration = round(float(joints[-1]), 6)
    events, judged_for = (
        tuple(event._replace(onset=moved(event.onset), offset=moved(event.offset)) for event in listed)
        for listed in (recording.events, recording.judged_for)
    )
    judged = [(moved(onset), moved(offset)) for onset, offset in gaps(recording.unjudged, recording.duration)]
    unjudged = tuple(gaps(judged, duration))
    return replace(
        recording, excerpts=tuple(excerpts), duration=duration, events=events, unjudged=unjudged, judged_for=judged_for
    )
