"""Telling whether two files hold the same recording, though their format, level, start or sample rate differ.

Comparing samples is slow, so every file gets a small sketch, and only those with like sketches are compared.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import scipy.fft
import soxr

from pmam_plugin.audio.decoding import audio_header, read_stretch
from pmam_plugin.audio.identity import remembered

SKETCH_SECONDS = 20  # from the middle of the file
SKETCH_SAMPLE_RATE = 8000
SKETCH_BANDS = 256
SKETCH_FLOOR = 1e-4  # of the mean power; what is quieter does not survive a lossy codec
LIKE_SKETCHES = 0.6  # cosine
NEIGHBOURS = 3

COMPARED_SECONDS = 10  # at the start, the middle and the end
MAX_SHIFT_SECONDS = 1
COMPARED_SAMPLE_RATE = 16_000  # codecs keep the waveform only in the lower bands
HIGHEST_ORDINARY_RATE = 48_000  # a file above this may have all its sound in the upper bands
LEAST_COHERENCE = 0.2
LEAST_CORRELATION = 0.6
SEGMENT_SECONDS = 0.125
SEGMENT_BANDS = 16
MOST_DIFFERENCE = 0.05
MOST_DIFFERENCE_OF_NAMESAKES = 0.2  # a shared name and a shared waveform together leave little doubt


def sketch_of(path: Path, channel: int | None = None) -> bytes:
    """The slope of the average spectrum between narrow bands, a byte each. Neither level nor timing changes it."""
    return bytes.fromhex(remembered(f"sketches-{channel or 0}", path, lambda path: _sketch(path, channel).hex()))


def _sketch(path: Path, channel: int | None) -> bytes:
    header = audio_header(path)
    onset = max(header.duration - SKETCH_SECONDS, 0) / 2
    sound = _read(path, onset, SKETCH_SECONDS, SKETCH_SAMPLE_RATE, channel)
    length = 2 * SKETCH_BANDS * scipy.fft.next_fast_len(len(sound) // (2 * SKETCH_BANDS) + 1)
    power = np.abs(scipy.fft.rfft(sound, length)[1:]) ** 2
    bands = power.reshape(SKETCH_BANDS, -1).mean(1, dtype=float)
    slopes = np.diff(np.log(bands + SKETCH_FLOOR * bands.mean() + 1e-30))
    slopes /= np.abs(slopes).mean() + 1e-30
    return np.rint(127 * np.tanh(slopes)).astype(np.int8).tobytes()


def alike_sketches(
    sketches: Sequence[bytes], others: Sequence[bytes], neighbours: int = NEIGHBOURS
) -> Iterator[list[int]]:
    """For each of `sketches`, the positions of the few `others` that may be the same recording, likeliest first."""
    ours, theirs = _directions(sketches), _directions(others)
    count = min(neighbours, len(others))
    for start in range(0, len(ours), 1024):
        for cosines in ours[start : start + 1024] @ theirs.T:
            near = np.flatnonzero(cosines > LIKE_SKETCHES)
            yield near[np.argsort(-cosines[near], kind="stable")[:count]].tolist()


def _directions(sketches: Sequence[bytes]) -> np.ndarray:
    slopes = np.frombuffer(b"".join(sketches), np.int8).reshape(len(sketches), SKETCH_BANDS - 1)
    vectors = np.pad(slopes.astype(np.float32), ((0, 0), (0, 1)), constant_values=1)  # so silence is like silence
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def same_recording(first: Path, second: Path, channel: int | None = None) -> bool:
    """Whether two files have the same waveform, and no sound that the other lacks, for as long as both last."""
    headers = [audio_header(first), audio_header(second)]
    shared, longer = sorted(header.duration for header in headers)
    if shared < longer / 2:
        return False
    sample_rate = min(header.sample_rate for header in headers)
    if sample_rate <= HIGHEST_ORDINARY_RATE:
        sample_rate = min(sample_rate, COMPARED_SAMPLE_RATE)
    spare = shared - COMPARED_SECONDS
    onsets = [0, spare / 2, spare] if spare > MAX_SHIFT_SECONDS else [0]
    limit = MOST_DIFFERENCE_OF_NAMESAKES if first.stem == second.stem else MOST_DIFFERENCE
    for onset in onsets:
        ours = _read(first, onset, COMPARED_SECONDS, sample_rate, channel)
        theirs = _read(second, onset, COMPARED_SECONDS, sample_rate, channel)
        if not _same_stretch(ours, theirs, sample_rate, limit):
            return False
    return True


def _read(path: Path, onset: float, seconds: float, sample_rate: int, channel: int | None) -> np.ndarray:
    sound = read_stretch(path, onset, onset + seconds, channel)
    return soxr.resample(sound, audio_header(path).sample_rate, sample_rate)


def _same_stretch(ours: np.ndarray, theirs: np.ndarray, sample_rate: int, most_difference: float) -> bool:
    if np.array_equal(ours, theirs):
        return True
    if not ours.any() or not theirs.any():
        return False
    shift = _coherent_shift(ours, theirs, sample_rate)
    if shift is None:
        return False
    ours, theirs = ours[max(shift, 0) :], theirs[max(-shift, 0) :]
    length = min(len(ours), len(theirs))
    ours, theirs = ours[:length], theirs[:length]
    return _is_correlated(ours, theirs) and _largest_difference(ours, theirs, sample_rate) < most_difference


def _is_correlated(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Between the spectra, as a fraction of a sample's shift would hide it between the waveforms."""
    length = scipy.fft.next_fast_len(len(ours), real=True)
    first, second = (scipy.fft.rfft(sound.astype(float), length) for sound in (ours, theirs))
    return bool(abs(np.vdot(first, second)) > LEAST_CORRELATION * np.linalg.norm(first) * np.linalg.norm(second))


def _coherent_shift(ours: np.ndarray, theirs: np.ndarray, sample_rate: int) -> int | None:
    """By how many samples `ours` is late, if at some shift the phases agree at many frequencies.

    Every frequency counts the same, so a shared hum, or a bird that repeats itself, is not enough.
    """
    shortest = min(len(ours), len(theirs))
    reach = min(round(MAX_SHIFT_SECONDS * sample_rate), shortest // 4)
    length = scipy.fft.next_fast_len(max(len(ours), len(theirs)) + reach, real=True)
    cross = scipy.fft.rfft(_faded(ours), length) * scipy.fft.rfft(_faded(theirs), length).conj()
    coherence = np.abs(scipy.fft.irfft(cross / (np.abs(cross) + 1e-30), length))
    shifts = np.arange(-reach, reach + 1)
    best = int(shifts[coherence[shifts].argmax()])
    chance = 6 / np.sqrt(shortest)
    return best if coherence[best] > max(LEAST_COHERENCE, chance) else None


def _faded(sound: np.ndarray) -> np.ndarray:
    """Abrupt ends are clicks, and those of any two sounds would agree."""
    position = np.linspace(0, 1, len(sound), dtype=np.float32)
    return sound * np.sin(np.pi / 2 * np.minimum(10 * np.minimum(position, 1 - position), 1)) ** 2


def _largest_difference(ours: np.ndarray, theirs: np.ndarray, sample_rate: int) -> float:
    """Between the two's spectra, in any short segment, as a share of its power. One event more makes it large."""
    segment = 2 * SEGMENT_BANDS * max(round(SEGMENT_SECONDS * sample_rate / (2 * SEGMENT_BANDS)), 1)
    our_levels, their_levels = _band_levels(ours, segment), _band_levels(theirs, segment)
    differences = np.square(our_levels - their_levels).sum(1)
    powers = np.square(np.maximum(our_levels, their_levels)).sum(1)
    shares = differences / np.maximum(powers, 1)  # a quiet segment is compared with the average one
    inner = shares[1:-1]  # codecs fade in and out
    return float((inner if len(inner) else shares).max())


def _band_levels(sound: np.ndarray, segment: int) -> np.ndarray:
    """Amplitudes `[segments,bands]`, scaled so that the average segment has a power of 1."""
    segments = np.pad(sound, (0, -len(sound) % segment)).reshape(-1, segment)
    power = np.abs(scipy.fft.rfft(segments)[:, 1:]) ** 2
    bands = power.reshape(len(segments), SEGMENT_BANDS, -1).sum(2, dtype=float)
    return np.sqrt(bands / (bands.sum(1).mean() + 1e-30))
