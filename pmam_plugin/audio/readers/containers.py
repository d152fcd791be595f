"""What a file's bytes say about how much sound it holds. Headers are often wrong, and decoders believe them."""

import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from pmam_plugin.errors import InputError

SLIGHTLY_OVER = 1024  # bytes; some recorders count their header as sound
SECTOR = 4096  # the most zeros that a recorder pads a file with
TAIL = 1 << 16  # bytes at the end of a file in which to look for tags
CHUNK_NAME = re.compile(rb"[\w ]{4}")
TAGS = re.compile(rb"LIST|id3 |ID3|TAG|APETAGEX|guan|wamd|bext|iXML|cue ")
RF64_DATA_SIZE_AT = 28


@dataclass(frozen=True)
class ChunkFormat:
    """How a container frames its chunks: a name, a size and the content."""

    first_chunk: int
    size_format: str
    alignment: int
    sound: bytes = b"data"
    name_bytes: int = 4
    size_counts_header: bool = False

    @property
    def header_bytes(self) -> int:
        """Of a chunk's name and size."""
        return self.name_bytes + struct.calcsize(self.size_format)


CHUNK_FORMATS = {
    b"RIFF": ChunkFormat(12, "<I", 2),
    b"RIFX": ChunkFormat(12, ">I", 2),
    b"RF64": ChunkFormat(12, "<I", 2),
    b"riff": ChunkFormat(40, "<Q", 8, name_bytes=16, size_counts_header=True),  # W64
    b"FORM": ChunkFormat(12, ">I", 2, sound=b"SSND"),  # AIFF
    b"caff": ChunkFormat(8, ">q", 1),
}


@dataclass(frozen=True)
class Chunk:
    """A chunk as its header gives it, in bytes."""

    name: bytes
    start: int
    size: int


@dataclass(frozen=True)
class Correction:
    """The bytes that a header should have at some position."""

    position: int
    content: bytes


@dataclass(frozen=True)
class SoundChunk:
    """What was found out about the chunk that holds the samples."""

    cut_off: bool = False
    correction: Correction | None = None
    too_large_for_header: bool = False


def find_sound_chunk(file: IO[bytes], magic: bytes) -> SoundChunk | None:
    """Hold the declared size of the samples against the file. `magic` is a key of `CHUNK_FORMATS`."""
    form = CHUNK_FORMATS[magic]
    file_end = file.seek(0, os.SEEK_END)
    chunk = next((chunk for chunk in _chunks(file, form, form.first_chunk) if chunk.name == form.sound), None)
    if chunk is None:
        return None
    size_at = chunk.start - struct.calcsize(form.size_format)
    size_format = form.size_format
    declared = chunk.size
    if magic == b"RF64":
        size_at, size_format = RF64_DATA_SIZE_AT, "<Q"
        file.seek(size_at)
        declared = int.from_bytes(file.read(8), "little")
    if 0 <= declared <= file_end - chunk.start and _sound_ends_at(file, form, chunk.start + declared, file_end):
        return SoundChunk()

    present = _start_of_tags(file, form, chunk.start, file_end) - chunk.start
    cut_off = declared > present + max(SLIGHTLY_OVER, chunk.start) and not _is_placeholder(declared)
    try:
        size = struct.pack(size_format, present + (form.header_bytes if form.size_counts_header else 0))
    except struct.error:
        return SoundChunk(too_large_for_header=True)
    return SoundChunk(cut_off, Correction(size_at, size))


def guano_fields(file: IO[bytes]) -> dict[str, str]:
    """The metadata that bat detectors and other recorders put into a WAV file (github.com/riggsd/guano-spec)."""
    form = CHUNK_FORMATS[b"RIFF"]
    chunk = next((chunk for chunk in _chunks(file, form, form.first_chunk) if chunk.name == b"guan"), None)
    if chunk is None:
        return {}
    file.seek(chunk.start)
    text = file.read(min(chunk.size, TAIL)).decode(errors="replace").replace("\0", "")
    fields = (line.split(":", 1) for line in text.split("\n") if ":" in line)
    return {key.strip(): value.strip() for key, value in fields}


def _is_placeholder(size: int) -> bool:
    """Programs that write to a pipe declare about the largest size that they can."""
    return size >= 1 << 62 or any(abs(size - largest) <= 2 * SECTOR for largest in (0x7F000000, 1 << 31, 1 << 32))


def _chunks(file: IO[bytes], form: ChunkFormat, position: int) -> Iterator[Chunk]:
    """From `position` on, for as long as there seem to be chunks."""
    file_end = file.seek(0, os.SEEK_END)
    while position + form.header_bytes <= file_end:
        file.seek(position)
        header = file.read(form.header_bytes)
        if not CHUNK_NAME.match(header):
            return
        (size,) = struct.unpack(form.size_format, header[form.name_bytes :])
        if form.size_counts_header:
            size -= form.header_bytes
        chunk = Chunk(header[:4], position + form.header_bytes, size)
        yield chunk
        position = chunk.start + max(size, 0) + -size % form.alignment


def _chunks_fill(file: IO[bytes], form: ChunkFormat, position: int, file_end: int) -> bool:
    """Whether there is nothing but chunks from `position` to the end."""
    ends = [chunk.start + chunk.size for chunk in _chunks(file, form, position)]
    return bool(ends) and abs(file_end - ends[-1]) < form.header_bytes


def _sound_ends_at(file: IO[bytes], form: ChunkFormat, position: int, file_end: int) -> bool:
    """Whether all that follows is chunks, tags or padding."""
    if file_end - position < form.header_bytes:
        return True
    for start in {position, position + -position % form.alignment}:  # not every program pads its chunks
        file.seek(start)
        following = file.read(SECTOR)
        if following.startswith(b"RIFF") and following[8:12] == b"WAVE":
            raise InputError(f"{file.name}: is two WAV files joined byte by byte. Join them in an audio editor.")
        if TAGS.match(following) or _chunks_fill(file, form, start, file_end):
            return True
        if len(following) < SECTOR and not any(following):
            return True
    return False


def _start_of_tags(file: IO[bytes], form: ChunkFormat, sound_start: int, file_end: int) -> int:
    """Where the chunks after the samples begin, or the end of the file if there are none."""
    tail_start = file.seek(max(file_end - TAIL, sound_start))
    starts = [tail_start + match.start() for match in TAGS.finditer(file.read())]
    return next((start for start in starts if _chunks_fill(file, form, start, file_end)), file_end)


def riff_is_cut_off(file: IO[bytes]) -> bool:
    """For an AVI file, whose length FFmpeg scales to what is there without a word."""
    file.seek(4)
    declared = int.from_bytes(file.read(4), "little")
    return file.seek(0, os.SEEK_END) + SLIGHTLY_OVER < declared and not _is_placeholder(declared)


@dataclass(frozen=True)
class OggPages:
    """What a walk through an Ogg file's pages found."""

    streams: int
    cut_off: bool


OGG_HEADER_BYTES = 27
OGG_SEARCH_BYTES = 1 << 24
OGG_FIRST_PAGE = 2
OGG_LAST_PAGE = 4


def walk_ogg_pages(file: IO[bytes]) -> OggPages:
    """Count the streams, of which joined files have several, and see whether the last page is whole."""
    file_end = file.seek(0, os.SEEK_END)
    position = 0
    streams = 0
    ended = False
    while position < file_end:
        file.seek(position)
        header = file.read(OGG_HEADER_BYTES)
        if len(header) < OGG_HEADER_BYTES or not header.startswith(b"OggS"):
            if not ended and b"OggS" in file.read(OGG_SEARCH_BYTES):
                raise InputError(f"{file.name}: damaged at byte {position}.")
            return OggPages(streams, cut_off=not ended)
        flags, segments = header[5], header[26]
        if flags & OGG_FIRST_PAGE:
            streams += 1
        ended = bool(flags & OGG_LAST_PAGE)
        position += OGG_HEADER_BYTES + segments + sum(file.read(segments))
    return OggPages(streams, cut_off=position > file_end)


LONGEST_MP3_FRAME = 1441  # bytes
MP3_FRAME_COUNT = re.compile(rb"\0{8}(?:(?:Xing|Info)\0{3}[\x01\x03\x07\x0f]|VBRI.{10})(.{4})", re.DOTALL)
MPEG1_KBPS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
MPEG2_KBPS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)


def mp3_frame_bytes(frame: bytes, sample_rate: int) -> int | None:
    """How long an MP3 frame says that it is. None if it does not begin as one."""
    if len(frame) < 3 or frame[0] != 0xFF or frame[1] & 0xE6 != 0xE2:
        return None
    is_mpeg1 = frame[1] & 0x08
    bit_rate = 1000 * (MPEG1_KBPS if is_mpeg1 else MPEG2_KBPS)[frame[2] >> 4]
    samples = 1152 if is_mpeg1 else 576
    padding = frame[2] >> 1 & 1
    return samples * bit_rate // (8 * sample_rate) + padding


def mp3_frame_count(file: IO[bytes], first_sound: int) -> int | None:
    """How many frames an MP3 declares, in a frame before the first one with sound, which is at byte `first_sound`."""
    start = file.seek(max(first_sound - LONGEST_MP3_FRAME, 0))
    found = MP3_FRAME_COUNT.search(file.read(first_sound - start))
    return int.from_bytes(found[1], "big") if found else None
