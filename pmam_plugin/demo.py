"""Every stage on generated sounds, with a tiny model and no download."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.signal

from pmam_plugin import pipeline
from pmam_plugin.config import load_config
from pmam_plugin.files import replacing, require_empty
from pmam_plugin.prepare.soundscapes import write_corpus

log = logging.getLogger(__name__)

SAMPLE_RATE = 16_000
SECONDS = 5
CLIPS = {"strong": 60, "synth": 60, "weak": 60, "unlabeled": 400, "synth_val": 100, "test": 150}


def _time(rng: np.random.Generator, shortest: float, longest: float) -> np.ndarray:
    return np.arange(int(rng.uniform(shortest, longest) * SAMPLE_RATE)) / SAMPLE_RATE


def _harmonics(pitch: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    phase = 2 * np.pi * np.cumsum(pitch) / SAMPLE_RATE
    return np.sum([weight * np.sin(number * phase) for number, weight in enumerate(weights, 1)], axis=0)


def _beep(rng: np.random.Generator) -> np.ndarray:
    return _harmonics(np.full_like(_time(rng, 0.3, 0.8), rng.uniform(1800, 2600)), [1, 0, 0.2])


def _chirp(rng: np.random.Generator) -> np.ndarray:
    return _harmonics(rng.uniform(2800, 3600) + 1500 * (_time(rng, 0.4, 1.2) * rng.uniform(5, 9) % 1), [1])


def _engine(rng: np.random.Generator) -> np.ndarray:
    return _harmonics(rng.uniform(70, 130) * (1 + 0.05 * _time(rng, 1.2, 3)), rng.uniform(0.3, 1, 6).tolist())


def _hiss(rng: np.random.Generator) -> np.ndarray:
    band = scipy.signal.butter(4, [rng.uniform(3500, 5000), 7500], "bandpass", fs=SAMPLE_RATE, output="sos")
    return scipy.signal.sosfilt(band, rng.standard_normal(len(_time(rng, 0.6, 2.5))))


def _siren(rng: np.random.Generator) -> np.ndarray:
    wail = 1 + 0.2 * np.sin(2 * np.pi * rng.uniform(1.5, 4) * _time(rng, 1, 2.5))
    return _harmonics(rng.uniform(650, 1000) * wail, [1, 0.5, 0.2])


SOUNDS = {"Beep": _beep, "Chirp": _chirp, "Engine": _engine, "Hiss": _hiss, "Siren": _siren}


def make_corpus(folder: Path, clips: Mapping[str, int] = CLIPS, seconds: float = SECONDS) -> Path:
    """Write that many clips for each split, and return their data file."""
    with replacing(folder) as draft:
        write_corpus(draft, {split: (count, SOUNDS) for split, count in clips.items()}, SAMPLE_RATE, seconds)
    return folder / "data.yaml"


def run_demo(out: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Make the corpus in `out/corpus` if it is not there, train in `out/run`, and return the results."""
    config = load_config("demo", overrides)
    config = config.model_copy(update={"runtime": config.runtime.model_copy(update={"cache_dir": out / "cache"})})
    corpus = out / "corpus"
    if not (corpus / "data.yaml").exists():
        require_empty(corpus)
        log.info("Mixing %d clips into %s", sum(CLIPS.values()), corpus)
        make_corpus(corpus)
    return pipeline.run(config, corpus / "data.yaml", out / "run")
