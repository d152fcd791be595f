"""Choosing how to read a file, by its content."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np
import soundfile

from pmam_plugin.audio.readers import containers
from pmam_plugin.audio.readers.ffmpeg import FfmpegReader
from pmam_plugin.audio.readers.header import Header
from pmam_plugin.audio.readers.sndfile import SndfileReader
from pmam_plugin.errors import InputError


class Reader(Protocol):
    """A file that is ready to be decoded."""

    header: Header
    is_lossy: bool

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        """Those samples as float32 `[N,channels]`, a block at a time."""


def open_reader(path: Path) -> Reader:
    """A reader for the file, with its metadata in the header."""
    try:
        str(path).encode()
        with path.open("rb") as file:
            magic = file.read(4)
            sound = containers.find_sound_chunk(file, magic) if magic in containers.CHUNK_FORMATS else None
            pages = containers.walk_ogg_pages(file) if magic == b"OggS" else None
            cut_avi = magic == b"RIFF" and not sound and containers.riff_is_cut_off(file)
            guano = containers.guano_fields(file) if magic == b"RIFF" else {}
    except UnicodeEncodeError as error:
        raise InputError(f"{path}: its name is not valid Unicode. Rename it.") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror.lower() if error.strerror else error}.") from error
    reader = _choose_reader(path, magic, sound, pages, cut_avi=cut_avi)
    reader.header = replace(reader.header, guano=guano)
    return reader


def _choose_reader(
    path: Path, magic: bytes, sound: containers.SoundChunk | None, pages: containers.OggPages | None, *, cut_avi: bool
) -> Reader:
    """libsndfile gets the uncompressed, FLAC and Ogg files that it is known to read whole, and FFmpeg the rest."""
    if sound and sound.too_large_for_header:
        return FfmpegReader(path, ignore_length=True)
    with suppress(soundfile.LibsndfileError):  # a codec that only FFmpeg has
        if sound or (pages and pages.streams == 1 and not pages.cut_off):
            quick = SndfileReader(path, sound)
            if quick.reads_whole:
                return quick
    cut_off = cut_avi or any(found.cut_off for found in (sound, pages) if found)
    reader = FfmpegReader(path, cut_off=cut_off)
    if magic == b"fLaC" and reader.has_declared_length:
        with suppress(soundfile.LibsndfileError):
            return SndfileReader(path)
    return reader
