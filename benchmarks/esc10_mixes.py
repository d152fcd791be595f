"""The ESC-10 corpus: ten-second mixes of field recordings, in DESED's splits. corpora.py is its command.

Our figures rest on these very clips, so the numbers here and the order of the random draws must stay. For
that reason it does not use the package's mixer.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import soundfile

from pmam_plugin.corpus.data_file import DataOptions, Source, write_data_file
from pmam_plugin.corpus.splits import kind_of
from pmam_plugin.labels.desed import write_strong
from pmam_plugin.labels.events import Event, Stretch
from pmam_plugin.labels.tags import write_weak

SAMPLE_RATE, SECONDS = 44_100, 10
FRAME = SAMPLE_RATE // 100  # also the length of a fade
CLIPS = {"synth": 300, "strong": 100, "weak": 150, "unlabeled": 1000, "synth_val": 200, "test": 400}
# The folds of ESC-10 that each split draws on. A fold has 8 recordings of each class.
FOLDS = {"synth": "1", "strong": "1", "weak": "1", "unlabeled": "123", "synth_val": "2", "test": "4"}
CHANCE_BY_SOUND_COUNT = (0.02, 0.2, 0.35, 0.28, 0.15)  # from none to four
SNR_DB = (6, 24)
# These are mixed in whole, and labelled where they are loud. The other classes give an excerpt, labelled throughout.
INTERMITTENT = {"Baby_cry", "Dog_bark", "Person_sneeze", "Rooster"}
EXCERPT_SECONDS = (2, 5)
LOUD_DB, AUDIBLE_DB = 18, 40  # under a recording's own peak
SHORTEST_PAUSE, SHORTEST_EVENT = 0.15, 0.25  # seconds, by DESED's rules


def without_short_pauses(stretches: Iterable[Stretch]) -> list[Stretch]:
    """In order, with those joined that lie closer than `SHORTEST_PAUSE`."""
    joined: list[Stretch] = []
    for onset, offset in sorted(stretches):
        if joined and onset - joined[-1][1] < SHORTEST_PAUSE:
            onset, earlier_offset = joined.pop()
            offset = max(offset, earlier_offset)
        joined.append((onset, offset))
    return joined


def near_peak(samples: np.ndarray, decibels: float) -> list[Stretch]:
    """Where the power is within that many decibels of its highest."""
    frames = samples[: len(samples) - len(samples) % FRAME].reshape(-1, FRAME)
    power = (frames**2).mean(1)
    above = np.flatnonzero(power > power.max() * 10 ** (-decibels / 10))
    return without_short_pauses(zip(above / 100, (above + 1) / 100, strict=True))


def read_sounds(folder: Path, folds: str) -> dict[str, list[np.ndarray]]:
    """By class, those folds' recordings without the quiet at either end."""
    sounds = defaultdict(list)
    for file in sorted(folder.glob(f"*/[{folds}]-*.ogg")):
        samples, _ = soundfile.read(file, dtype="float32")
        stretches = near_peak(samples, LOUD_DB if file.parent.name in INTERMITTENT else AUDIBLE_DB)
        start, stop = int(stretches[0][0] * SAMPLE_RATE), int(stretches[-1][1] * SAMPLE_RATE)
        sounds[file.parent.name].append(samples[start:stop])
    return sounds


def coloured_noise(rng: np.random.Generator) -> np.ndarray:
    """One clip of it, with a random slope and unit variance."""
    white = np.fft.rfft(rng.standard_normal(SECONDS * SAMPLE_RATE))
    frequencies = np.fft.rfftfreq(SECONDS * SAMPLE_RATE, 1 / SAMPLE_RATE)
    noise = np.fft.irfft(white / (frequencies + 50) ** rng.uniform(0.4, 1))
    return noise / noise.std()


def draw_sound(rng: np.random.Generator, label: str, recordings: list[np.ndarray]) -> tuple[np.ndarray, list[Stretch]]:
    """A sound of that class at a random level above the noise, and the stretches of it that get the label."""
    samples = recordings[rng.integers(len(recordings))]
    if label in INTERMITTENT:
        labelled = near_peak(samples, LOUD_DB)
    else:
        length = min(int(rng.uniform(*EXCERPT_SECONDS) * SAMPLE_RATE), len(samples))
        samples = samples[rng.integers(len(samples) - length + 1) :][:length]
        labelled = [(0, length / SAMPLE_RATE)]
    level = np.sqrt((samples**2).sum() / (SAMPLE_RATE * sum(offset - onset for onset, offset in labelled)))
    fade_in = (np.arange(len(samples)) / FRAME).clip(max=1)
    gain = np.minimum(fade_in, fade_in[::-1]) * 10 ** (rng.uniform(*SNR_DB) / 20) / level
    return samples * gain, labelled


def mix(rng: np.random.Generator, sounds: Mapping[str, list[np.ndarray]]) -> tuple[np.ndarray, list[Event]]:
    """One clip and its labels."""
    clip, stretches = coloured_noise(rng), defaultdict(list)
    for _ in range(rng.choice(len(CHANCE_BY_SOUND_COUNT), p=CHANCE_BY_SOUND_COUNT)):
        label = list(sounds)[rng.integers(len(sounds))]
        samples, labelled = draw_sound(rng, label, sounds[label])
        start = rng.integers(len(clip) - len(samples))
        clip[start : start + len(samples)] += samples
        for onset, offset in labelled:
            end = start / SAMPLE_RATE + max(offset, onset + SHORTEST_EVENT)
            stretches[label].append((start / SAMPLE_RATE + onset, min(end, SECONDS)))
    events = [
        Event(round(onset, 3), round(offset, 3), label)
        for label, of_class in stretches.items()
        for onset, offset in without_short_pauses(of_class)
    ]
    return clip * rng.uniform(0.2, 0.9) / np.abs(clip).max(), sorted(events)


def write_mixes(out: Path, sounds_folder: Path) -> None:
    """The audio, the labels and the data file, from a folder of recordings for each class."""
    sources = {}
    for seed, (split, count) in enumerate(CLIPS.items()):
        rng, sounds = np.random.default_rng(seed), read_sounds(sounds_folder, FOLDS[split])
        folder, table = Path("audio", split), Path(f"{split}.tsv")
        (out / folder).mkdir(parents=True)
        labels: dict[str, list[Event]] = {}
        while len(labels) < count:
            clip, events = mix(rng, sounds)
            if events or split != "weak":
                name = f"{split}_{len(labels):05}.wav"
                soundfile.write(out / folder / name, clip, SAMPLE_RATE)
                labels[name] = events
        if split == "weak":
            write_weak(out / table, {name: {event.label for event in events} for name, events in labels.items()})
        elif split != "unlabeled":
            write_strong(out / table, labels)
        sources[split] = Source(folder, kind_of(split).labelling, None if split == "unlabeled" else table)
    write_data_file(out, sources, DataOptions(audio_max_len=SECONDS))
