"""Strongly labelled soundscapes, mixed from isolated sounds."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import soundfile
import yaml
from tqdm import tqdm

from pmam_plugin.corpus.data_file import SPLITS
from pmam_plugin.corpus.labels import Event, merge_overlaps, write_strong, write_weak

Draw = Callable[[np.random.Generator], np.ndarray]  # gives one sound of a class
SNR_DB = (3, 20)
AUDIBLE_DB = 25  # under a sound's own peak
FADE, SHORTEST_PAUSE, SHORTEST_EVENT = 0.01, 0.15, 0.25  # seconds; the last two are DESED's rules


def coloured_noise(rng: np.random.Generator, samples: int) -> np.ndarray:
    spectrum = np.fft.rfft(rng.standard_normal(samples))
    return np.fft.irfft(spectrum / (np.fft.rfftfreq(samples) + 0.003) ** rng.uniform(0.2, 1), samples)


def audible_spans(sound: np.ndarray, rate: int) -> list[tuple[int, int]]:
    """In samples: where the sound is near its own peak, without its short pauses."""
    step = round(FADE * rate)
    power = np.add.reduceat(np.square(sound, dtype=float), np.arange(0, len(sound), step))
    loud = np.flatnonzero(power > power.max() * 10 ** (-AUDIBLE_DB / 10))
    runs = np.split(loud, np.flatnonzero(np.diff(loud) > SHORTEST_PAUSE / FADE) + 1)
    return [(int(run[0]) * step, min(int(run[-1] + 1) * step, len(sound))) for run in runs if len(run)]


def mix_soundscape(
    rng: np.random.Generator, sounds: Mapping[str, Draw], rate: int, seconds: float, background: Draw | None = None
) -> tuple[np.ndarray, list[Event]]:
    """Up to four sounds over noise or a `background`; about one clip in twenty has none."""
    samples, events = round(seconds * rate), []
    mix = np.resize(background(rng), samples).astype(float) if background else coloured_noise(rng, samples)
    mix /= max(mix.std(), 1e-9)
    for _ in range(rng.integers(1, 5) if rng.random() > 0.05 else 0):
        label = sorted(sounds)[rng.integers(len(sounds))]
        sound = sounds[label](rng)[:samples]
        if spans := audible_spans(sound, rate):
            to_edge = np.minimum(np.arange(len(sound)), np.arange(len(sound))[::-1])
            power = np.square(sound, dtype=float).sum() / sum(stop - first for first, stop in spans)
            gain = 10 ** (rng.uniform(*SNR_DB) / 20) / np.sqrt(power)
            start = int(rng.integers(samples - len(sound) + 1))
            mix[start : start + len(sound)] += sound * gain * np.minimum(to_edge / (FADE * rate), 1)
            for first, stop in spans:
                onset = min((start + first) / rate, seconds - SHORTEST_EVENT)
                events.append(
                    Event(round(onset, 3), round(max((start + stop) / rate, onset + SHORTEST_EVENT), 3), label)
                )
    return mix * rng.uniform(0.1, 0.9) / np.abs(mix).max(initial=1e-9), merge_overlaps(events)


def write_corpus(
    folder: Path,
    splits: Mapping[str, tuple[int, Mapping[str, Draw]]],
    rate: int,
    seconds: float,
    seed: int = 0,
    background: Draw | None = None,
) -> None:
    """For each split, that many clips from those sounds, with labels of its kind; and data.yaml."""
    block: dict[str, object] = {"audio_max_len": seconds}
    for split, (clips, sounds) in splits.items():
        rng = np.random.default_rng([seed, list(SPLITS).index(split)])
        (folder / split).mkdir(parents=True)
        events = {}
        for number in tqdm(range(clips), f"mixing {split}", leave=False):
            name = f"{split}_{number:05d}.wav"
            audio, events[name] = mix_soundscape(rng, sounds, rate, seconds, background)
            soundfile.write(folder / split / name, audio, rate)
        prefix, labelling = SPLITS[split]
        block[f"{prefix}_folder"] = split
        if labelling == "strong":
            write_strong(folder / f"{split}.tsv", events)
        elif labelling == "weak":
            write_weak(
                folder / f"{split}.tsv", {name: {event.label for event in found} for name, found in events.items()}
            )
        if labelling != "none":
            block[f"{prefix}_tsv"] = f"{split}.tsv"
    (folder / "data.yaml").write_text(yaml.safe_dump({"data": block}, sort_keys=False), encoding="utf-8")
