"""What the labelled sounds are like: how long they last, and at which frequencies they stand out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.signal

from pmam_plugin.audio.decoding import read_stretch
from pmam_plugin.corpus.corpus import Corpus, Recording
from pmam_plugin.labels.events import Event

BAND_EDGES = 4 * 2 ** (np.arange(100) / 6)  # sixths of an octave, from 4 Hz to beyond any recorder
BAND_CENTRES = np.sqrt(BAND_EDGES[:-1] * BAND_EDGES[1:])
EVENTS_A_CLASS = 16
LONGEST_STRETCH = 1.0  # seconds of an event that are analysed
BACKGROUND_STRETCHES = 4
PROMINENCE_DB = 20  # of an event's contrast with its background, only the top counts
CLEAR_DB = 10  # a fainter event has less say
TAIL = 0.1  # share of a class's contrast that may lie beyond each end of its range


class Occurrence(NamedTuple):
    """An event, and the recording that it is in."""

    recording: Recording
    event: Event


class Spectrum(NamedTuple):
    """Where a class stands out from its background, in hertz."""

    lowest: float
    centre: float
    highest: float
    spread: float  # the ratio by which an event's own centre typically differs from the class's


class Survey(NamedTuple):
    """What the training splits hold."""

    recordings: list[Recording]  # the labelled ones, or all if none is
    events: dict[str, list[Occurrence]]  # by class
    spectra: dict[str, Spectrum | None]  # by class; None where the labels do not show it


def survey_of(corpus: Corpus) -> Survey:
    """It reads the training splits alone, and a few seconds of audio for each class."""
    recordings = [r for split in corpus.with_role("training") for r in corpus.splits[split].recordings]
    events = defaultdict(list)
    for recording in recordings:
        for event in recording.events or ():
            events[event.label].append(Occurrence(recording, event))
    spectra = {name: class_spectrum(events[name], corpus.channel) for name in corpus.classes if name in events}
    labelled = [recording for recording in recordings if recording.events or recording.tags]
    return Survey(labelled or recordings, dict(events), dict.fromkeys(corpus.classes) | spectra)


def durations_of(occurrences: Sequence[Occurrence]) -> np.ndarray:
    """Each event's length in seconds."""
    return np.array([event.offset - event.onset for _, event in occurrences])


def duration_quantile(events: Mapping[str, Sequence[Occurrence]], share: float) -> float:
    """The length that this share of the events stays under, if every class counts alike."""
    percentiles = np.linspace(0.005, 0.995, 100)
    return float(np.quantile([np.quantile(durations_of(listed), percentiles) for listed in events.values()], share))


def class_spectrum(occurrences: Sequence[Occurrence], channel: int | None = None) -> Spectrum | None:
    """From a sample of one class's events. None if few of them stand out, or have a background to compare with."""
    chosen = np.unique(np.linspace(0, len(occurrences) - 1, EVENTS_A_CLASS).round().astype(int))
    contrasts = np.array([_contrast(occurrences[number], channel) for number in chosen])
    contrasts = contrasts[contrasts.any(1)]
    if len(contrasts) < len(chosen) / 4:
        return None
    shapes = contrasts / contrasts.sum(1, keepdims=True)
    clarity = contrasts.max(1).clip(max=CLEAR_DB)
    cumulative = np.average(shapes, 0, clarity).cumsum()
    lowest, centre, highest = BAND_CENTRES[np.searchsorted(cumulative, [TAIL, 0.5, 1 - TAIL])].tolist()
    log_centres = shapes @ np.log(BAND_CENTRES)
    spread = np.exp(np.median(np.abs(log_centres - np.median(log_centres))))
    return Spectrum(lowest, centre, highest, float(spread))


def _contrast(occurrence: Occurrence, channel: int | None) -> np.ndarray:
    """In each band, the decibels by which the event exceeds its background, beyond what chance would give."""
    recording, event = occurrence
    length = min(event.offset - event.onset, LONGEST_STRETCH)
    starts = _background_starts(occurrence, length)
    if not starts:
        return np.zeros(len(BAND_CENTRES))
    sound = _band_powers(recording, (event.onset + event.offset - length) / 2, length, channel)
    nearby = [_band_powers(recording, start, length, channel) for start in starts]
    background = np.quantile(nearby, 0.75, axis=0)  # not the median, which a gust of wind would exceed
    floor = 1e-6 * sound.max() + 1e-30  # for a background of digital silence
    decibels = 10 * np.log10((sound + floor) / (background + floor))
    fft_bins = np.diff(BAND_EDGES) * length
    chance = 3 + 10 * np.log10(1 + 6 / np.sqrt(fft_bins))
    # A stretch shows nothing of a band that is narrower than its FFT's bins.
    excess = np.where(fft_bins >= 1, decibels - chance, 0)
    return (excess - max(excess.max() - PROMINENCE_DB, 0)).clip(0)


def _background_starts(occurrence: Occurrence, length: float) -> list[float]:
    """The nearest stretches of that length that hold no event, or failing that none of this class."""
    recording, event = occurrence
    steps = np.arange(4 * BACKGROUND_STRETCHES) * length
    starts = np.column_stack([event.onset - length - steps, event.offset + steps]).ravel()
    starts = starts[(starts >= 0) & (starts + length <= recording.duration)]
    everything = recording.events or ()
    for avoided in (everything, [other for other in everything if other.label == event.label]):
        onsets = np.array([other.onset for other in avoided])
        offsets = np.array([other.offset for other in avoided])
        overlaps = np.minimum(starts[:, None] + length, offsets) - np.maximum(starts[:, None], onsets)
        free = starts[overlaps.max(1, initial=0) < 0.01 * length]
        if len(free):
            return free[:BACKGROUND_STRETCHES].tolist()
    return []


def _band_powers(recording: Recording, start: float, length: float, channel: int | None) -> np.ndarray:
    samples = read_stretch(recording.path, start, start + length, channel)
    frequencies, density = scipy.signal.periodogram(samples, recording.sample_rate, "hann")
    return np.histogram(frequencies, BAND_EDGES, weights=density.astype(float))[0]
