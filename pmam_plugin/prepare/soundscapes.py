"""Strongly labelled soundscapes, mixed from isolated sounds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from pmam_plugin.corpus.data_file import DataOptions, Source, write_data_file
from pmam_plugin.corpus.splits import SPLIT_KINDS
from pmam_plugin.labels.desed import write_strong
from pmam_plugin.labels.events import Event, merge_overlaps
from pmam_plugin.labels.tags import write_weak
from pmam_plugin.terminal import progress

SNR_DB = (3, 20)
MOST_SOUNDS = 4
EMPTY_SHARE = 0.05
AUDIBLE_DB = 25  # under a sound's own peak
FADE = 0.01  # seconds
SHORTEST_PAUSE = 0.15  # seconds, by DESED's rules
SHORTEST_EVENT = 0.25  # likewise


class Span(NamedTuple):
    """Part of a sound, in samples."""

    start: int
    stop: int


@dataclass(frozen=True)
class Sound:
    """A sound of some class, and where in it the class is audible."""

    samples: np.ndarray
    spans: list[Span]


Draw = Callable[[np.random.Generator], Sound | np.ndarray]
"""Gives one sound of a class. Bare samples are audible wherever they are near their own peak."""
DrawBackground = Callable[[np.random.Generator], np.ndarray]


class Soundscape(NamedTuple):
    """A mixed clip and its labels."""

    audio: np.ndarray
    events: list[Event]


def coloured_noise(rng: np.random.Generator, samples: int) -> np.ndarray:
    """Noise whose spectrum falls with a random slope."""
    spectrum = np.fft.rfft(rng.standard_normal(samples))
    return np.fft.irfft(spectrum / (np.fft.rfftfreq(samples) + 0.003) ** rng.uniform(0.2, 1), samples)


def short_time_power(sound: np.ndarray, sample_rate: int) -> np.ndarray:
    """In steps of `FADE` seconds."""
    return np.add.reduceat(np.square(sound, dtype=float), np.arange(0, len(sound), round(FADE * sample_rate)))


def audible_spans(sound: np.ndarray, sample_rate: int, floor: float = 0) -> list[Span]:
    """Where a sound's `short_time_power` is near its own peak and above `floor`, with short pauses closed."""
    step = round(FADE * sample_rate)
    power = short_time_power(sound, sample_rate)
    loud = np.flatnonzero(power > max(power.max() * 10 ** (-AUDIBLE_DB / 10), floor))
    runs = np.split(loud, np.flatnonzero(np.diff(loud) > SHORTEST_PAUSE / FADE) + 1)
    return [Span(int(run[0]) * step, min(int(run[-1] + 1) * step, len(sound))) for run in runs if len(run)]


def mix_soundscape(
    rng: np.random.Generator,
    sounds: Mapping[str, Draw],
    sample_rate: int,
    seconds: float,
    background: DrawBackground | None = None,
) -> Soundscape:
    """Up to four sounds over noise or a `background`; about one clip in twenty has none."""
    samples = round(seconds * sample_rate)
    mix = np.resize(background(rng), samples).astype(float) if background else coloured_noise(rng, samples)
    mix /= max(mix.std(), 1e-9)
    events = []
    count = rng.integers(1, MOST_SOUNDS + 1) if rng.random() > EMPTY_SHARE else 0
    for _ in range(count):
        label = sorted(sounds)[rng.integers(len(sounds))]
        sound = sounds[label](rng)
        if not isinstance(sound, Sound):
            sound = Sound(sound[:samples], audible_spans(sound[:samples], sample_rate))
        if not sound.spans:
            continue
        scaled = _at_level(sound, rng.uniform(*SNR_DB), sample_rate)
        position = int(rng.integers(samples - len(scaled) + 1))
        mix[position : position + len(scaled)] += scaled
        for span in sound.spans:
            onset = min((position + span.start) / sample_rate, seconds - SHORTEST_EVENT)
            offset = max((position + span.stop) / sample_rate, onset + SHORTEST_EVENT)
            events.append(Event(round(onset, 3), round(offset, 3), label))
    return Soundscape(mix * rng.uniform(0.1, 0.9) / np.abs(mix).max(initial=1e-9), merge_overlaps(events))


def _at_level(sound: Sound, decibels: float, sample_rate: int) -> np.ndarray:
    """With faded ends, and that far above a power of 1 where it is audible."""
    power = np.square(sound.samples, dtype=float).sum() / sum(span.stop - span.start for span in sound.spans)
    gain = 10 ** (decibels / 20) / np.sqrt(power)
    from_start = np.arange(len(sound.samples))
    to_edge = np.minimum(from_start, from_start[::-1])
    return sound.samples * gain * np.minimum(to_edge / (FADE * sample_rate), 1)


def write_corpus(
    folder: Path,
    splits: Mapping[str, tuple[int, Mapping[str, Draw]]],
    sample_rate: int,
    seconds: float,
    seed: int = 0,
    background: DrawBackground | None = None,
) -> None:
    """Write the clips of each split, its kind of labels, and data.yaml.

    Args:
        folder: Gets everything.
        splits: For each, how many clips it has and the sounds to draw for each class.
        sample_rate: Of the sounds and the clips.
        seconds: In a clip.
        seed: For every draw.
        background: By default, coloured noise.
    """
    sources = {}
    for split, (clips, sounds) in splits.items():
        rng = np.random.default_rng([seed, list(SPLIT_KINDS).index(split)])
        (folder / split).mkdir(parents=True)
        events = {}
        for number in progress(range(clips), f"mixing {split}"):
            name = f"{split}_{number:05d}.wav"
            soundscape = mix_soundscape(rng, sounds, sample_rate, seconds, background)
            soundfile.write(folder / split / name, soundscape.audio, sample_rate)
            events[name] = soundscape.events
        labelling = SPLIT_KINDS[split].labelling
        table = Path(f"{split}.tsv")
        if labelling == "strong":
            write_strong(folder / table, events)
        elif labelling == "weak":
            write_weak(folder / table, {name: {event.label for event in found} for name, found in events.items()})
        sources[split] = Source(Path(split), labelling, None if labelling == "none" else table)
    write_data_file(folder, sources, DataOptions(audio_max_len=seconds))
