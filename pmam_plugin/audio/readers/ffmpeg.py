"""Reading with FFmpeg, which knows every format and reads past a wrong header."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import av
import numpy as np

from pmam_plugin.audio.readers import containers
from pmam_plugin.audio.readers.header import Header, NoSoundError
from pmam_plugin.errors import InputError
from pmam_plugin.files import file_stamp

FFMPEG_BLOCK = 1 << 14
LENGTH_TOLERANCE = 0.1  # seconds; codecs pad their last frame
PADDING_FRAMES = 4  # the most that an encoder adds
PREROLL = 0.5  # seconds decoded before a stretch, as a frame may depend on earlier ones
# Not playlists and the like, which would make FFmpeg open other files or addresses.
FFMPEG_FORMATS = "wav,w64,aiff,caf,au,nistsphere,flac,wv,ogg,mp3,aac,amr,asf,mov,matroska,avi,mpeg,mpegts"
DECLARING_LENGTH = {"flac", "wv", "asf", "mov", "matroska"}  # for others FFmpeg guesses it
SEEKING_EXACTLY = {"wav", "flac", "wv", "mp3", "mov"}


class FfmpegReader:
    """Reads with FFmpeg, through PyAV.

    Args:
        path: The file.
        cut_off: Whether it is already known to have lost its end.
        ignore_length: Whether to read a WAV file to its last byte.
    """

    def __init__(self, path: Path, *, cut_off: bool = False, ignore_length: bool = False) -> None:
        self.path = path
        self.ignore_length = ignore_length
        self.scan = _scan(path.resolve(), ignore_length, tuple(file_stamp(path, strict=True)))
        self.header = replace(self.scan.header, cut_off=cut_off or self.scan.header.cut_off)
        self.is_lossy = self.scan.is_lossy

    @property
    def has_declared_length(self) -> bool:
        """Whether the file is as long as it says."""
        return self.scan.as_declared

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        """Those samples as float32 `[N,channels]`, a block at a time."""
        sample_rate = self.scan.header.sample_rate
        with _open_track(self.path, self.ignore_length) as track:
            position = 0
            frames = track.frames()
            if self.scan.seeks_exactly and start > PREROLL * sample_rate:
                track.seek(self.scan.first_time + min(start / sample_rate, self.scan.header.duration) - PREROLL)
                first = next(frames, None)
                if first is None:
                    return
                position = round((first.time - self.scan.first_time) * sample_rate)
                frames = itertools.chain([first], frames)
            for block in _as_blocks(frames, sample_rate):
                yield block[max(start - position, 0) : None if stop is None else max(stop - position, 0)]
                position += len(block)
                if stop is not None and position >= stop:
                    return


def encoded_packets(path: Path) -> Iterator[bytes]:
    """The sound as it is stored, without the tags and pictures around it."""
    with _open_track(path, ignore_length=False) as track:
        yield from map(bytes, track.packets())


def _as_blocks(frames: Iterable[Any], sample_rate: int) -> Iterator[np.ndarray]:
    """Joined files may change their rate and their channels on the way. All get `sample_rate`."""
    for _, alike in itertools.groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name)):
        resampler = av.AudioResampler("flt", rate=sample_rate, frame_size=FFMPEG_BLOCK)
        for frame in itertools.chain(alike, [None]):
            for block in resampler.resample(frame):
                yield block.to_ndarray().reshape(block.samples, -1)


class _AudioStream:
    """The sound track of an open container."""

    def __init__(self, path: Path, container: Any) -> None:
        self.path = path
        self.container = container
        self.stream = container.streams.best("audio")
        self.format = container.format.name.partition(",")[0]
        self.ends_badly = False
        """After `frames`: whether the last packet could not be decoded."""

    def seek(self, seconds: float) -> None:
        self.container.seek(math.floor(seconds / self.stream.time_base), stream=self.stream)

    def packets(self, *streams: Any) -> Iterator[Any]:
        """Up to the end, or to where the container breaks off."""
        with suppress(av.InvalidDataError, av.EOFError):
            yield from (packet for packet in self.container.demux(*streams or [self.stream]) if packet.size)

    def frames(self) -> Iterator[Any]:
        """The decoded sound. A gap in it would shift every later time, and is an error."""
        seconds = 0.0
        for packet in self.packets():
            try:
                decoded = packet.decode()
            except av.FFmpegError:
                # Joined MP3s have tags and pictures between their frames, and a track may open on half a frame.
                self.ends_badly = self.format != "mp3" and seconds > 0
                continue
            if self.ends_badly:
                raise InputError(f"{self.path}: damaged after {seconds:.1f} s.")
            for frame in decoded:
                seconds += frame.samples / frame.sample_rate
                yield frame
        yield from self.stream.codec_context.decode(None)


@contextmanager
def _open_track(path: Path, ignore_length: bool) -> Iterator[_AudioStream]:
    options = {"format_whitelist": FFMPEG_FORMATS, "protocol_whitelist": "file"}
    if ignore_length:
        options["ignore_length"] = "1"
    try:
        with av.open(f"file:{path.absolute()}", container_options=options) as container:
            if not container.streams.audio and container.streams.video:
                raise NoSoundError(f"{path}: is a video with no sound.")
            best = container.streams.best("audio")
            if best is None or best.codec_context is None:
                raise InputError(f"{path}: damaged, or holds no audio that can be decoded.")
            yield _AudioStream(path, container)
    except av.FFmpegError as error:
        raise InputError(f"{path}: damaged, cut off, or not an audio file ({error.strerror}).") from error


@dataclass(frozen=True)
class _Scan:
    header: Header
    first_time: float
    """The container's time for the first sample."""
    is_lossy: bool
    as_declared: bool = False
    seeks_exactly: bool = False


@functools.lru_cache(4096)
def _scan(path: Path, ignore_length: bool, version: object) -> _Scan:
    """Find a file's true length, decoding it only if its packets leave doubt. `version` is for the cache."""
    with _open_track(path, ignore_length) as track:
        first = next(track.frames(), None)
        if first is None:
            raise InputError(f"{path}: holds no audio.")
        first_time = first.time or 0.0
        header = Header(
            first.sample_rate, first.layout.nb_channels, 0.0, comment=track.container.metadata.get("comment", "")
        )
        is_lossy = not track.stream.codec_context.codec.lossless
        seeks_exactly = track.format in SEEKING_EXACTLY
    with _open_track(path, ignore_length) as track:
        declared = _declared_seconds(track)
        extent = _mp3_extent(track) if track.format == "mp3" else _extent(track, first_time, declared)
    if extent.sound_end is not None:
        length = extent.sound_end - first_time
        if declared is None or abs(extent.file_end - first_time - declared) < LENGTH_TOLERANCE:
            is_exact = declared is not None and abs(length - declared) < 1 / header.sample_rate
            if declared and track.format == "mp3":
                length = min(length, declared)
            header = replace(header, duration=length, cut_off=extent.cut_off)
            return _Scan(header, first_time, is_lossy, is_exact, seeks_exactly)
    with _open_track(path, ignore_length) as track:
        samples = sum(frame.samples * header.sample_rate / frame.sample_rate for frame in track.frames())
        duration = round(samples) / header.sample_rate
        is_short = declared is not None and max(duration, extent.file_end - first_time) < declared - LENGTH_TOLERANCE
        cut_off = is_short or extent.cut_off or track.ends_badly
    return _Scan(replace(header, duration=duration, cut_off=cut_off), first_time, is_lossy)


def _declared_seconds(track: _AudioStream) -> float | None:
    """The sound's length, or failing that the whole file's, if the file states it."""
    if track.format == "mp3":
        return _declared_mp3_seconds(track)
    if track.format in DECLARING_LENGTH and track.stream.duration:
        return float(track.stream.duration * track.stream.time_base)
    if track.format in DECLARING_LENGTH and track.container.duration:
        return track.container.duration / av.time_base
    return None


def _declared_mp3_seconds(track: _AudioStream) -> float | None:
    """FFmpeg's figure leaves out the encoder's padding, but is a guess if there is no count that it believes."""
    first = next(track.packets())
    with track.path.open("rb") as file:
        frames = containers.mp3_frame_count(file, first.pos)
    if not frames:
        return None
    counted = float(frames * first.duration * first.time_base)
    unpadded = float((track.stream.duration or 0) * track.stream.time_base)
    return unpadded if 0 <= counted - unpadded < PADDING_FRAMES * counted / frames else counted


@dataclass(frozen=True)
class _Extent:
    """Where a file's packets end, in the container's time."""

    sound_end: float | None = None
    """None if only decoding can tell."""
    file_end: float = 0.0
    """Of the streams that the declared length is about."""
    cut_off: bool = False


def _packet_end(packet: Any) -> float:
    return float(((packet.pts or 0) + (packet.duration or 0)) * packet.time_base)


def _extent(track: _AudioStream, first_time: float, declared: float | None) -> _Extent:
    if declared is None:
        return _Extent()
    with suppress(av.FFmpegError):  # the place may be lost, or the file have no index
        track.seek(first_time + max(declared - 1, 0))
    declares_own_length = track.stream.duration and track.format != "asf"
    streams = [track.stream] if declares_own_length else list(track.container.streams)
    sound_end = None
    file_end = 0.0
    for packet in track.packets(*streams):
        file_end = max(file_end, _packet_end(packet))
        if packet.stream.index == track.stream.index:
            sound_end = None if packet.is_corrupt else _packet_end(packet)
    return _Extent(sound_end if _times_count_samples(track, declared) else None, file_end)


def _times_count_samples(track: _AudioStream, declared: float) -> bool:
    """A video's packets may have gaps between their times, and then its sound is shorter than they say."""
    if track.format != "mov":
        return track.format in SEEKING_EXACTLY
    codec = track.stream.codec_context
    frame_seconds = (codec.frame_size or 1) / codec.sample_rate
    return bool(0 <= track.stream.frames * frame_seconds - declared < PADDING_FRAMES * frame_seconds)


def _mp3_extent(track: _AudioStream) -> _Extent:
    """An MP3 is its frames, so they are counted. Anything else between them leaves the length in doubt."""
    sample_rate = track.stream.codec_context.sample_rate
    last = None
    odd_packets = 0
    missing_bytes = 0
    for last in track.packets():
        missing_bytes = (containers.mp3_frame_bytes(bytes(last), sample_rate) or 0) - last.size
        if missing_bytes:
            odd_packets += 1
    if last is None:
        return _Extent()
    if odd_packets > 1:
        return _Extent(cut_off=missing_bytes > 0)
    end = _packet_end(last)
    return _Extent(None if odd_packets else end, end, cut_off=missing_bytes > 0)
