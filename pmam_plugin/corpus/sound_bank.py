"""`pmam synthesize`: a corpus from a folder of isolated sounds for each class."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pmam_plugin.audio.decoding import find_files, stream_audio
from pmam_plugin.corpus.labels import ClassNames
from pmam_plugin.corpus.soundscapes import Draw, audible_spans, write_corpus
from pmam_plugin.corpus.splitting import assign, related
from pmam_plugin.corpus.summary import sound_digests
from pmam_plugin.corpus.tables import Row
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.files import replacing, require_empty

log = logging.getLogger(__name__)

HELD_OUT = 0.2  # for validation, and again for test: a share of the sounds, and a multiple of the training clips
LONGEST = 0.6  # share of a clip that one sound may fill
SPLIT_OF_PART = {"train": "synth", "validation": "synth_val", "test": "test"}


def synthesize(
    bank: Path,
    out: Path,
    *,
    clips: int = 500,
    seconds: float = 10,
    rate: int = 32_000,
    backgrounds: Path | None = None,
    seed: int = 0,
) -> Path:
    """Each sound goes to one split alone. `backgrounds` holds recordings to use in place of noise."""
    require_empty(out)
    labels = _read_bank(bank)
    groups = related({path: [digest] for path, digest in sound_digests(list(labels)).items()})
    parts = assign([{labels[path] for path in group} for group in groups], HELD_OUT, HELD_OUT, seed)

    @functools.lru_cache(256)
    def load(path: Path) -> np.ndarray:
        sound = np.concatenate(list(stream_audio(path, rate)))
        if not sound.any():
            raise InputError(f"{path}: is silent.")
        spans = audible_spans(sound, rate)
        return sound[spans[0][0] : spans[-1][1]]

    def drawing_from(paths: Sequence[Path], longest: float) -> Draw:
        def draw(rng: np.random.Generator) -> np.ndarray:
            sound, length = load(paths[int(rng.integers(len(paths)))]), round(longest * seconds * rate)
            start = rng.integers(max(len(sound) - length, 0) + 1)
            return sound[start : start + length]

        return draw

    splits = {}
    for part, split in SPLIT_OF_PART.items():
        sounds: dict[str, list[Path]] = {}
        for path in (path for group, its in zip(groups, parts, strict=True) if its == part for path in group):
            sounds.setdefault(labels[path], []).append(path)
        if absent := sorted(set(labels.values()) - sounds.keys()):
            log.warning("Too few sounds to put every class in %s; it lacks %s.", split, some_of(absent))
        if sounds:
            count = clips if part == "train" else max(round(HELD_OUT * clips), 1)
            splits[split] = count, {name: drawing_from(paths, LONGEST) for name, paths in sounds.items()}
    if backgrounds and not find_files(backgrounds):
        raise InputError(f"{backgrounds}: is not a folder that holds audio files.")
    with replacing(out.resolve()) as draft:
        write_corpus(
            draft, splits, rate, seconds, seed, drawing_from(find_files(backgrounds), 1) if backgrounds else None
        )
    return out / "data.yaml"


def _read_bank(bank: Path) -> dict[Path, str]:
    names, labels = ClassNames(), {}
    for path in find_files(bank):
        folder, *rest = path.relative_to(bank).parts
        if not rest:
            raise InputError(f"{path}: has no class. Put it in a folder named after its class.")
        labels[path] = names.resolve(folder.strip(), Row(bank / folder, None, {}))
    if not labels:
        raise InputError(f"{bank}: needs a folder of audio files for each class.")
    return labels
