"""The page on which a person answers whether detections are right."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soxr

from pmam_plugin.audio.decoding import audio_header, read_stretch
from pmam_plugin.errors import InputError
from pmam_plugin.files import fingerprint, require_empty
from pmam_plugin.labels.tables import as_text
from pmam_plugin.prediction.batch.folder import ResultsFolder
from pmam_plugin.prediction.review.answers import Detection, detections_by_class, stored_answers
from pmam_plugin.prediction.review.precision import choose_sample
from pmam_plugin.report import figures
from pmam_plugin.report.listening import playable, playback_note, playback_speed
from pmam_plugin.report.pages import data_address, write_page
from pmam_plugin.terminal import progress

log = logging.getLogger(__name__)

PAGE = "review.html"
MOST_DETECTIONS = 3000  # each takes about 50 kB
CONTEXT, LONGEST = 0.75, 10.0  # seconds, as they are played
COLUMNS, FFT_SIZE = 600, 512


def write_review(folder: ResultsFolder, out: Path, classes: Sequence[str], count: int, seed: int) -> int:
    """Sample up to `count` unanswered detections of each class, and return how many the page in `out` has."""
    require_empty(out)
    answered = stored_answers(folder)
    with_events = [entry for entry in folder.results() if entry.events]
    there = [entry for entry in with_events if entry.is_there()]
    if len(there) < len(with_events):
        log.warning(
            "%d recordings are no longer where they were, and cannot be reviewed. If they have moved, run "
            "`pmam predict` on their new place first.",
            len(with_events) - len(there),
        )
    rng = np.random.default_rng(seed)
    sample = []
    for found in detections_by_class(there, classes).values():
        unanswered = [one for one in found if one.key not in answered]
        confidences = np.array([one.confidence for one in unanswered])
        sample += [unanswered[position] for position in choose_sample(confidences, count, rng)]
    if not sample:
        raise InputError(f"{folder.path}: has no detections to review.")
    if len(sample) > MOST_DETECTIONS:
        raise InputError(f"A page takes {MOST_DETECTIONS} detections, not {len(sample)}. Choose some with --classes.")
    items = [_item(one, folder.settings["channel"]) for one in progress(sample, "cutting sounds")]
    storage_key = fingerprint([one.key for one in sample])
    write_page(out / PAGE, "review.html", items=items, storage_key=storage_key, found=folder.path.name)
    return len(sample)


def _item(detection: Detection, channel: int | None) -> dict[str, object]:
    """The confidence is left out, so that it cannot sway the answer."""
    entry, event = detection
    path, sample_rate = entry.recording.path, entry.sample_rate
    speed = playback_speed(sample_rate)
    start = max(event.onset - CONTEXT * speed, 0)
    stop = min(event.offset + CONTEXT * speed, start + LONGEST * speed, entry.duration)
    slowdown = entry.slowdown()
    recorded = read_stretch(path, start / slowdown, stop / slowdown, channel)
    samples = soxr.resample(recorded, audio_header(path).sample_rate / slowdown, sample_rate)
    return {
        "key": detection.key,
        "label": event.label,
        "recording": entry.recording.name,
        "cells": [as_text(entry.recording.name), f"{event.onset:.3f}"],
        "seconds": [start, stop],
        "marked": [event.onset, event.offset],
        "kilohertz": sample_rate / 2000,
        "note": playback_note(sample_rate),
        "sound": playable(samples, sample_rate),
        "picture": data_address("image/jpeg", figures.thumbnail(samples, columns=COLUMNS, fft_size=FFT_SIZE)),
    }
