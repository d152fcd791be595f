"""MAESTRO's scoring: chunks are put back into whole recordings and judged in one-second segments."""

import math
import re
from collections.abc import Mapping

import numpy as np

from pmam_plugin.corpus import maestro
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.evaluation.metrics.summary import Metrics, segment_metrics
from pmam_plugin.evaluation.postprocess import segments
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.evaluation.validation import respelled
from pmam_plugin.labels.events import Event, merge_overlaps


def join_chunks(scores: Mapping[str, Scores], durations: Mapping[str, float]) -> dict[str, Scores]:
    """Overlap-add: each second of a recording gets the mean over the chunks that hold it."""
    chunks: dict[str, list[tuple[int, np.ndarray]]] = {}
    ends: dict[str, float] = {}
    classes = next(iter(scores.values())).classes
    for clip, chunk in scores.items():
        recording, onset, offset = maestro.locate_chunk(clip)
        rows = np.stack([chunk.track(name).values for name in classes])
        means = np.stack([track.values for track in segments(chunk.boundaries, rows)], 1)
        chunks.setdefault(recording, []).append((int(onset), means[: math.ceil(offset - onset)]))
        ends[recording] = max(ends.get(recording, 0), offset)
    joined = {}
    for recording, parts in chunks.items():
        duration = durations.get(recording, ends[recording])
        sums = np.zeros((math.ceil(duration), len(classes)))
        counts = np.zeros((len(sums), 1))
        for first, means in parts:
            held = sums[first : first + len(means)]
            held += means[: len(held)]
            counts[first : first + len(means)] += 1
        joined[recording] = Scores(np.minimum(np.arange(len(sums) + 1), duration), sums / counts.clip(1), classes)
    return joined


def is_maestro(reference: Reference) -> bool:
    """Whether it has MAESTRO's classes, on clips that are named as its chunks."""
    chunks = all(re.fullmatch(r".+-\d+-\d+", clip) for clip in reference.events)
    return chunks and set(reference.classes) <= set(maestro.CLASSES)


def recordings_of(chunks: Reference) -> dict[str, list[Event]]:
    """The events of the scored classes, by the recording that their chunks were cut from."""
    events: dict[str, list[Event]] = {}
    for clip, in_chunk in chunks.events.items():
        recording, start, _ = maestro.locate_chunk(clip)
        events.setdefault(recording, []).extend(
            Event(int(start) + event.onset, int(start) + event.offset, event.label)
            for event in in_chunk
            if event.label in maestro.SCORED_CLASSES
        )
    return {recording: merge_overlaps(found) for recording, found in events.items()}


def maestro_metrics(scores: Mapping[str, Scores], chunks: Reference) -> Metrics:
    """For scores by chunk. `chunks` holds events by chunk, and may hold the durations of whole recordings."""
    return recording_metrics(join_chunks({clip: scores[clip] for clip in chunks.events}, chunks.durations), chunks)


def recording_metrics(scores: Mapping[str, Scores], chunks: Reference, origin: object = "The system") -> Metrics:
    """For scores by whole recording, as the stock baseline writes them. `origin` names them in errors."""
    events = recordings_of(chunks)
    if missing := sorted(events.keys() - scores.keys()):
        raise InputError(f"{origin}: has no scores for the recordings {some_of(missing)}.")
    reference = Reference(events, {recording: scores[recording].end for recording in events}, len(events))
    metrics = segment_metrics(respelled(scores, reference.classes, origin), reference) if reference.classes else {}
    return metrics | {"coverage": chunks.coverage()}
