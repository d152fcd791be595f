"""MAESTRO's scoring: chunks are put back into whole recordings and judged in one-second segments."""

import math
from collections.abc import Mapping

import numpy as np

from pmam_plugin.corpus import maestro
from pmam_plugin.corpus.labels import Event, merge_overlaps
from pmam_plugin.evaluation.metrics import Metrics, segment_metrics
from pmam_plugin.evaluation.postprocess import segments
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores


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


def long_form_metrics(scores: Mapping[str, Scores], chunks: Reference) -> Metrics:
    """`chunks` holds events by chunk, and may hold the durations of whole recordings."""
    joined = join_chunks({clip: scores[clip] for clip in chunks.events}, chunks.durations)
    events: dict[str, list[Event]] = {recording: [] for recording in joined}
    for clip, in_chunk in chunks.events.items():
        recording, start, _ = maestro.locate_chunk(clip)
        scored = (event for event in in_chunk if event.label in maestro.SCORED_CLASSES)
        events[recording] += [Event(int(start) + e.onset, int(start) + e.offset, e.label) for e in scored]
    durations = {recording: float(whole.boundaries[-1]) for recording, whole in joined.items()}
    reference = Reference({name: merge_overlaps(found) for name, found in events.items()}, durations, len(events))
    return (segment_metrics(joined, reference) if reference.classes else {}) | {"coverage": chunks.coverage()}
