"""Decoding: any rate and any number of channels in, mono at the model's rate out."""

import hashlib
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
import soxr

from pmam_plugin.audio.finding import clip_id, find_files  # noqa: F401
from pmam_plugin.errors import InputError

BLOCK = 1 << 20  # samples decoded at a time
RATES, MAX_CHANNELS = (100, 768_000), 1024
UNKNOWN_WAV_SIZE = 0x7FFFF000  # programs that write to a pipe declare this many bytes or more


def _check_rate(rate: int, origin: object) -> None:
    if not RATES[0] <= rate <= RATES[1]:
        raise InputError(f"{origin}: a sample rate of {rate} Hz is not between {RATES[0]} and {RATES[1]}.")


@contextmanager
def _open(path: Path) -> Iterator[soundfile.SoundFile]:
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    try:
        with soundfile.SoundFile(path) as file:
            # libsndfile reads a cut-off file without complaint, and only notes it in its log.
            sizes = re.search(r"^ *(?:data|SSND) : (\d+) \(should be (\d+)\)", file.extra_info, re.MULTILINE)
            if sizes and int(sizes[2]) < int(sizes[1]) < UNKNOWN_WAV_SIZE:
                raise InputError(f"{path}: truncated; it holds {sizes[2]} of its {sizes[1]} bytes of audio.")
            if "lacks an end-of-stream bit" in file.extra_info and "Junk after the last page" in file.extra_info:
                raise InputError(f"{path}: truncated; it ends in the middle of an Ogg page.")
            if not file.frames:
                raise InputError(f"{path}: holds no audio.")
            _check_rate(file.samplerate, path)
            yield file
    except UnicodeEncodeError as error:
        raise InputError(f"{path}: its name is not valid Unicode. Rename it.") from error
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path}: damaged, or not an audio file ({error.error_string})") from error


class Header(NamedTuple):
    sample_rate: int
    duration: float

    @property
    def rate(self) -> int:
        return self.sample_rate


def audio_header(path: Path) -> Header:
    with _open(path) as file:
        return Header(file.samplerate, file.frames / file.samplerate)


def as_samples(audio: Any, origin: object = "The audio") -> np.ndarray:
    """An array `[N]` or `[N,channels]` of floats, or of signed integers as audio files hold them."""
    samples = np.asarray(audio)
    if samples.ndim not in (1, 2) or not all(samples.shape[1:]) or math.prod(samples.shape[1:]) > MAX_CHANNELS:
        raise InputError(f"{origin} has the shape {samples.shape}. Put time first and the channels last.")
    if samples.dtype.kind != "f" and samples.dtype not in (np.int16, np.int32):
        raise InputError(f"{origin} has the type {samples.dtype}. Give floats, int16 or int32.")
    return samples


class Converter:
    """Turns chunks `[N]` or `[N,channels]` into mono float32 at another rate, with no seams between them."""

    def __init__(self, source_rate: int, rate: int, origin: object = "The audio", channel: int | None = None) -> None:
        self.channel = channel
        _check_rate(source_rate, origin)
        self.origin = origin
        self.resampler = None if source_rate == rate else soxr.ResampleStream(source_rate, rate, 1)

    def __call__(self, chunk: np.ndarray, *, last: bool = False) -> np.ndarray:
        chunk = as_samples(chunk, self.origin)
        if self.channel and chunk.ndim == 2:
            chunk = chunk[:, self.channel - 1]
        mono = np.ascontiguousarray(
            chunk
            if chunk.ndim == 1
            else np.einsum("nc->n", chunk, dtype=np.result_type(chunk, np.float32)) / chunk.shape[1],
            dtype=np.float32,
        )
        if chunk.dtype.kind == "i":
            mono = mono / np.float32(2 ** (8 * chunk.itemsize - 1))
        if not np.isfinite(mono).all():
            raise InputError(f"{self.origin}: holds samples that are NaN or infinite.")
        return mono if self.resampler is None else self.resampler.resample_chunk(mono, last=last)

    def flush(self) -> np.ndarray:
        return self(np.zeros(0), last=True)


def stream_audio(path: Path, rate: int | None, channel: int | None = None) -> Iterator[np.ndarray]:
    """Mono chunks at `rate`, or at the file's own."""
    with _open(path) as file:
        convert = Converter(file.samplerate, rate or file.samplerate, path, channel)
        while len(block := file.read(BLOCK // file.channels, dtype="float32")):
            yield convert(block)
        if file.tell() < file.frames - file.samplerate // 2:  # an MP3 header's length is only an estimate
            raise InputError(f"{path}: truncated; it ends after {file.tell() / file.samplerate:.1f} s.")
        yield convert.flush()


def read_stretch(path: Path, onset: float, offset: float, channel: int | None = None) -> np.ndarray:
    """Mono samples between two times in seconds, at the file's own sample rate."""
    with _open(path) as file:
        start = file.seek(min(max(round(onset * file.samplerate), 0), file.frames))
        block = file.read(max(round(offset * file.samplerate) - start, 0), dtype="float32")
        return Converter(file.samplerate, file.samplerate, path, channel)(block)


def sound_digest(path: Path) -> str:
    """Decodes the whole file. Copies of a recording agree, whatever their names, tags and lossless formats."""
    digest = hashlib.sha256()
    for chunk in stream_audio(path, None):
        digest.update(chunk.data)
    return digest.hexdigest()
