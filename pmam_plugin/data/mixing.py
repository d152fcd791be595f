"""Strongly labelled soundscapes, mixed from isolated sounds."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import soundfile
import yaml

from pmam_plugin.data.labels import Event, merge_overlaps, write_strong
from pmam_plugin.data.sources import SPLITS
from pmam_plugin.data.tables import write_table

Draw = Callable[[np.random.Generator], np.ndarray]  # gives one sound of a class
SNR_DB = (3, 20)
FADE = 0.01  # seconds


def coloured_noise(rng: np.random.Generator, samples: int) -> np.ndarray:
    spectrum = np.fft.rfft(rng.standard_normal(samples))
    noise = np.fft.irfft(spectrum / (np.fft.rfftfreq(samples) + 0.003) ** rng.uniform(0.2, 1), samples)
    return noise / noise.std()


def mix_soundscape(
    rng: np.random.Generator, sounds: Mapping[str, Draw], rate: int, seconds: float
) -> tuple[np.ndarray, list[Event]]:
    """Up to four sounds over noise; about one clip in twenty has none."""
    mix, events = coloured_noise(rng, round(seconds * rate)), []
    for _ in range(rng.integers(1, 5) if rng.random() > 0.05 else 0):
        label = sorted(sounds)[rng.integers(len(sounds))]
        sound = sounds[label](rng)[: len(mix)]
        to_edge = np.minimum(np.arange(len(sound)), np.arange(len(sound))[::-1])
        gain = 10 ** (rng.uniform(*SNR_DB) / 20) / np.sqrt(np.mean(sound**2))
        start = int(rng.integers(len(mix) - len(sound) + 1))
        mix[start : start + len(sound)] += sound * gain * np.minimum(to_edge / (FADE * rate), 1)
        events.append(Event(round(start / rate, 3), round((start + len(sound)) / rate, 3), label))
    return mix * rng.uniform(0.1, 0.9) / np.abs(mix).max(), merge_overlaps(events)


def write_corpus(
    folder: Path, splits: Mapping[str, tuple[int, Mapping[str, Draw]]], rate: int, seconds: float, seed: int = 0
) -> None:
    """For each split, that many clips from those sounds, with labels of its kind; and data.yaml."""
    block: dict[str, object] = {"audio_max_len": seconds}
    for split, (clips, sounds) in splits.items():
        rng = np.random.default_rng([seed, list(SPLITS).index(split)])
        (folder / split).mkdir(parents=True)
        events = {}
        for number in range(clips):
            name = f"{split}_{number:05d}.wav"
            audio, events[name] = mix_soundscape(rng, sounds, rate, seconds)
            soundfile.write(folder / split / name, audio, rate)
        prefix, labelling = SPLITS[split]
        block[f"{prefix}_folder"] = split
        if labelling == "strong":
            write_strong(folder / f"{split}.tsv", events)
        elif labelling == "weak":
            tags = [(name, ",".join(sorted({event.label for event in found}))) for name, found in events.items()]
            write_table(folder / f"{split}.tsv", ("filename", "event_labels"), tags)
        if labelling != "none":
            block[f"{prefix}_tsv"] = f"{split}.tsv"
    (folder / "data.yaml").write_text(yaml.safe_dump({"data": block}, sort_keys=False), encoding="utf-8")
