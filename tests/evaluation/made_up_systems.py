"""Scores and references for the tests of evaluation."""

import numpy as np

from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.labels.events import Event, merge_overlaps

CLASSES = ("a", "b", "c")
HALF = {"dtc_threshold": 0.5, "gtc_threshold": 0.5}


def random_system(seed, clips=12, levels=None, noise=0.25, seconds=200.0):
    """Noisy scores for random events. Clips count as long ones, so that PSDS allows some false alarms."""
    rng, scores, events = np.random.default_rng(seed), {}, {}
    for clip in map(str, range(clips)):
        edges = (np.arange(rng.integers(40, 120)) * 0.05).round(6)
        spans = [(rng.uniform(0, edges[-1]), rng.uniform(0.1, 1.5), c) for c in CLASSES * 2 if rng.random() < 0.5]
        events[clip] = merge_overlaps(Event(round(a, 2), round(a + n, 2), c) for a, n, c in spans if clip != "0")
        values = rng.normal(0.3, noise, (len(edges) - 1, 3))
        for event in events[clip]:
            values[(edges[:-1] >= event.onset) & (edges[:-1] < event.offset), CLASSES.index(event.label)] += 0.45
        values = values.clip(0, 1)
        scores[clip] = Scores(edges, (values * levels).round() / levels if levels else values, CLASSES)
    return scores, Reference(events, dict.fromkeys(events, seconds), clips)


def tables(scores):
    return {clip: clip_scores.table() for clip, clip_scores in scores.items()}


def one_clip(scored, true, seconds=100, frame=0.1):
    """The clip "x". `scored` holds events whose confidences become the scores, which are 0 elsewhere."""
    classes = tuple(sorted({event.label for event in (*scored, *true)}))
    values = np.zeros((round(seconds / frame), len(classes)), np.float32)
    for event in scored:
        values[round(event.onset / frame) : round(event.offset / frame), classes.index(event.label)] = event.confidence
    scores = Scores((np.arange(len(values) + 1) * frame).round(6), values, classes)
    return {"x": scores}, Reference({"x": sorted(true)}, {"x": seconds}, 1)


def triples(reference):
    """The events as sed_scores_eval takes them."""
    return {clip: [event[:3] for event in events] for clip, events in reference.events.items()}
