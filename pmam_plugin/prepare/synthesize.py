"""`pmam synthesize`: a corpus from a folder of isolated sounds for each class."""

import functools
import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pmam_plugin.audio.decoding import Converter, audio_header, read_stretch, stream_audio
from pmam_plugin.audio.finding import find_audio
from pmam_plugin.corpus.checks import undecodable
from pmam_plugin.corpus.data_file import DATA_FILE_NAME, corpus_folder
from pmam_plugin.corpus.duplicates import originals_of, sketch_all
from pmam_plugin.corpus.splits import Role
from pmam_plugin.errors import Faults, InputError, some_of
from pmam_plugin.files import require_empty
from pmam_plugin.labels.class_names import ClassNames
from pmam_plugin.prepare.soundscapes import Sound, Span, audible_spans, short_time_power, write_corpus
from pmam_plugin.prepare.split import assign, related

log = logging.getLogger(__name__)

HELD_OUT = 0.2  # for validation, and again for test: a share of the sounds, and a multiple of the training clips
LONGEST = 0.6  # share of a clip that one sound may fill
SPLIT_OF_ROLE: dict[Role, str] = {"training": "synth", "validation": "synth_val", "test": "test"}
QUIET_PERCENTILE = 25  # of a file's short-time power, taken for its room noise
LEAST_CONTRAST_DB = 12  # between a file's peak and its quiet; with less, it is one steady sound
ABOVE_QUIET_DB = 7
SOUNDS_KEPT = 256  # in memory


def synthesize(
    bank: Path,
    out: Path,
    *,
    clips: int = 500,
    seconds: float = 10,
    sample_rate: int = 32_000,
    backgrounds: Path | None = None,
    seed: int = 0,
) -> Path:
    """Mix training, validation and test clips. Each sound goes to one of the three alone.

    Args:
        bank: Holds a folder of isolated sounds for each class.
        out: A new or empty folder.
        clips: For training.
        seconds: In a clip.
        sample_rate: Of the clips.
        backgrounds: Holds recordings to use in place of noise.
        seed: For every draw.

    Returns:
        The path of data.yaml.
    """
    require_empty(out)
    labels = _read_bank(bank)
    background_files = find_audio(backgrounds) if backgrounds else []
    if backgrounds and not background_files:
        raise InputError(f"{backgrounds}: is not a folder that holds audio files.")
    faults = Faults()
    for error in undecodable([*labels, *background_files], None).values():
        faults.add(error)
    faults.raise_any()

    sounds = _Sounds(sample_rate, round(LONGEST * seconds * sample_rate))
    splits = {}
    for role, files_by_class in _divide(labels, seed).items():
        count = clips if role == "training" else max(round(HELD_OUT * clips), 1)
        draws = {name: functools.partial(sounds.draw, files) for name, files in files_by_class.items()}
        splits[SPLIT_OF_ROLE[role]] = (count, draws)
    background = functools.partial(_draw_background, background_files, sample_rate, seconds) if backgrounds else None
    with corpus_folder(out) as draft:
        write_corpus(draft, splits, sample_rate, seconds, seed, background)
    return out / DATA_FILE_NAME


def _read_bank(bank: Path) -> dict[Path, str]:
    """Each file's class."""
    names = ClassNames()
    labels = {}
    for path in find_audio(bank):
        folder, *rest = path.relative_to(bank).parts
        if not rest:
            raise InputError(f"{path}: has no class. Put it in a folder named after its class.")
        meaning = names.meaning(folder.strip(), bank / folder)
        if not isinstance(meaning, str):
            raise InputError(f"{bank / folder}: in labels, '{folder}' marks a stretch and is no class. Rename it.")
        labels[path] = meaning
    if not labels:
        raise InputError(f"{bank}: needs a folder of audio files for each class.")
    return labels


def _divide(labels: dict[Path, str], seed: int) -> dict[Role, dict[str, list[Path]]]:
    """The files by role and class. Copies stay together."""
    files = list(labels)
    copies = originals_of(files, files, sketch_all(files))
    groups = related(files, ([path, *originals] for path, originals in copies.items()))
    roles = assign([{labels[path] for path in group} for group in groups], HELD_OUT, HELD_OUT, seed)
    divided: dict[Role, dict[str, list[Path]]] = {role: defaultdict(list) for role in SPLIT_OF_ROLE}
    for group, role in zip(groups, roles, strict=True):
        for path in group:
            divided[role][labels[path]].append(path)
    for role, files_by_class in divided.items():
        if absent := sorted(set(labels.values()) - files_by_class.keys()):
            log.warning("Too few sounds to put every class in %s; it lacks %s.", SPLIT_OF_ROLE[role], some_of(absent))
    return {role: files_by_class for role, files_by_class in divided.items() if files_by_class}


class _Sounds:
    """Draws excerpts of at most `longest` samples from a bank's files."""

    def __init__(self, sample_rate: int, longest: int) -> None:
        self.sample_rate = sample_rate
        self.longest = longest
        self._load = functools.lru_cache(SOUNDS_KEPT)(self._read)

    def _read(self, path: Path) -> Sound:
        """Where a file is audible is judged on the whole of it: an excerpt of its quiet would have a peak too."""
        samples = np.concatenate(list(stream_audio(path, self.sample_rate)))
        if not samples.any():
            raise InputError(f"{path}: is silent.")
        power = short_time_power(samples, self.sample_rate)
        quiet = np.percentile(power, QUIET_PERCENTILE)
        has_pauses = power.max() > quiet * 10 ** (LEAST_CONTRAST_DB / 10)
        floor = quiet * 10 ** (ABOVE_QUIET_DB / 10) if has_pauses else 0
        return Sound(samples, audible_spans(samples, self.sample_rate, floor))

    def draw(self, files: Sequence[Path], rng: np.random.Generator) -> Sound:
        """An excerpt that begins and ends where its class is audible."""
        whole = self._load(files[int(rng.integers(len(files)))])
        start = whole.spans[0].start
        if whole.spans[-1].stop - start > self.longest:
            lengths = np.array([span.stop - span.start for span in whole.spans])
            chosen = whole.spans[rng.choice(len(lengths), p=lengths / lengths.sum())]
            start = chosen.start + int(rng.integers(max(chosen.stop - chosen.start - self.longest, 0) + 1))
        spans = [
            Span(max(span.start - start, 0), min(span.stop - start, self.longest))
            for span in whole.spans
            if span.stop > start and span.start < start + self.longest
        ]
        return Sound(whole.samples[start : start + spans[-1].stop], spans)


def _draw_background(files: Sequence[Path], sample_rate: int, seconds: float, rng: np.random.Generator) -> np.ndarray:
    """From anywhere in a file, the quiet parts included."""
    path = files[int(rng.integers(len(files)))]
    header = audio_header(path)
    onset = rng.uniform(0, max(header.duration - seconds, 0))
    return Converter(header.sample_rate, sample_rate, path)(read_stretch(path, onset, onset + seconds), last=True)
