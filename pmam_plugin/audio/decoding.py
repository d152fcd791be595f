"""Decoding: any sample rate and any number of channels in, mono at the model's sample rate out."""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import soxr

from pmam_plugin.audio.channels import Downmix
from pmam_plugin.audio.readers.header import Header
from pmam_plugin.audio.readers.opening import Reader, open_reader
from pmam_plugin.audio.readers.sndfile import BLOCK_SAMPLES
from pmam_plugin.errors import InputError

log = logging.getLogger(__name__)

LOWEST_SAMPLE_RATE = 100
HIGHEST_SAMPLE_RATE = 768_000
MAX_CHANNELS = 1024


def audio_header(path: Path) -> Header:
    """A file's sample rate, channels and true duration."""
    return open_audio(path).header


def stream_audio(path: Path, sample_rate: int | None, channel: int | None = None) -> Iterator[np.ndarray]:
    """A whole file as mono chunks. Of a file that is cut off, what survives, with a warning.

    Args:
        path: The file.
        sample_rate: To convert it to, or None for its own.
        channel: Counted from 1. By default the channels are mixed.
    """
    reader = open_audio(path)
    header = reader.header
    if header.cut_off:
        log.warning("%s: is cut off. The %.2f s that survive are used.", path, header.duration)
    sample_rate = sample_rate or header.sample_rate
    convert = Converter(header.sample_rate, sample_rate, path, channel)
    step = max(BLOCK_SAMPLES * header.sample_rate // sample_rate, 1)  # so that raising the rate makes no huge chunk
    for block in reader.blocks():
        for start in range(0, len(block), step):
            yield convert(block[start : start + step])
    yield convert.flush()


def read_stretch(path: Path, onset: float, offset: float, channel: int | None = None) -> np.ndarray:
    """Mono samples between two times in seconds, at the file's own sample rate. It seeks where the format allows."""
    reader = open_audio(path)
    sample_rate = reader.header.sample_rate
    convert = Converter(sample_rate, sample_rate, path, channel)
    blocks = reader.blocks(max(round(onset * sample_rate), 0), max(round(offset * sample_rate), 0))
    return np.concatenate([*map(convert, blocks), convert.flush()])


def open_audio(path: Path) -> Reader:
    """A reader for a file that holds audio at a usable sample rate."""
    if not path.is_file():
        raise InputError(f"{path}: no such file.")
    reader = open_reader(path)
    if not reader.header.duration:
        raise InputError(f"{path}: holds no audio.")
    _check_sample_rate(reader.header.sample_rate, path)
    reader.header = _in_true_time(reader.header)
    return reader


def _in_true_time(header: Header) -> Header:
    """Some bat detectors slow their sound down, and say by how much in GUANO's `TE`."""
    factor = re.fullmatch(r"([1-9]\d{0,2})(?:\.0*)?", header.guano.get("TE", ""))
    expansion = int(factor[1]) if factor else 1
    if header.sample_rate * expansion > HIGHEST_SAMPLE_RATE:  # its sample rate has been set right already
        return header
    sample_rate, duration = header.sample_rate * expansion, header.duration / expansion
    return replace(header, sample_rate=sample_rate, duration=duration, time_expansion=expansion)


def _check_sample_rate(sample_rate: int, origin: object) -> None:
    if not LOWEST_SAMPLE_RATE <= sample_rate <= HIGHEST_SAMPLE_RATE:
        limits = f"{LOWEST_SAMPLE_RATE} and {HIGHEST_SAMPLE_RATE}"
        raise InputError(f"{origin}: a sample rate of {sample_rate} Hz is not between {limits}.")


def check_channel(channel: int | None, channels: int, origin: object) -> None:
    """Refuse a chosen channel that the audio does not have."""
    if channel is not None and not 1 <= channel <= channels:
        raise InputError(f"{origin}: has no channel {channel}. It has {channels}, counted from 1.")


def as_samples(audio: Any, origin: object = "The audio") -> np.ndarray:
    """An array `[N]` or `[N,channels]` of floats, or of signed integers as audio files hold them."""
    samples = np.asarray(audio)
    if samples.ndim not in (1, 2) or not 1 <= math.prod(samples.shape[1:]) <= MAX_CHANNELS:
        raise InputError(f"{origin} has the shape {samples.shape}. Put time first and the channels last.")
    if samples.dtype.kind != "f" and samples.dtype not in (np.int16, np.int32):
        raise InputError(f"{origin} has the type {samples.dtype}. Give floats, int16 or int32.")
    return samples


class Converter:
    """Turns chunks `[N]` or `[N,channels]` into mono float32 at another sample rate, with no seams between them.

    Args:
        source_rate: The chunks' sample rate.
        sample_rate: The result's.
        origin: What to blame for a bad chunk.
        channel: Counted from 1. By default the channels are mixed.
    """

    def __init__(
        self, source_rate: int, sample_rate: int, origin: object = "The audio", channel: int | None = None
    ) -> None:
        _check_sample_rate(source_rate, origin)
        self.source_rate = source_rate
        self.origin = origin
        self.channel = channel
        self._resampler = None if source_rate == sample_rate else soxr.ResampleStream(source_rate, sample_rate, 1)
        self._downmix: Downmix | None = None

    def __call__(self, chunk: np.ndarray, *, last: bool = False) -> np.ndarray:
        """Convert the next chunk. The resampler holds back a few samples until the `last`."""
        chunk = as_samples(chunk, self.origin)
        mono = np.ascontiguousarray(self._mono(chunk), dtype=np.float32)
        if chunk.dtype.kind == "i":
            mono = mono / np.float32(2 ** (8 * chunk.itemsize - 1))
        if not np.isfinite(mono).all():
            raise InputError(f"{self.origin}: holds samples that are NaN or infinite.")
        return mono if self._resampler is None else self._resampler.resample_chunk(mono, last=last)

    def flush(self) -> np.ndarray:
        """The samples that were held back."""
        return self(np.zeros(0), last=True)

    def _mono(self, chunk: np.ndarray) -> np.ndarray:
        if not len(chunk):
            return np.zeros(0)
        chunk = chunk.reshape(len(chunk), -1)
        channels = chunk.shape[1]
        check_channel(self.channel, channels, self.origin)
        if self.channel or channels == 1:
            return chunk[:, (self.channel or 1) - 1]
        if self._downmix is None or self._downmix.channels != channels:
            self._downmix = Downmix(round(self.source_rate), channels)
        with np.errstate(invalid="ignore"):  # samples that are not finite are refused afterwards
            return self._downmix(chunk)
