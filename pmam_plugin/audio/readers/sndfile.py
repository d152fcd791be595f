"""Reading with libsndfile, which is quick to open and to seek."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from pmam_plugin.audio.readers import containers
from pmam_plugin.audio.readers.header import Header
from pmam_plugin.errors import InputError

BLOCK_SAMPLES = 1 << 20  # samples decoded at a time
LONGEST_OGG_PAGE = 1 << 18  # samples
FLAC_START = b"fLaC\0\0\0\x22"


class _CorrectedFile(io.FileIO):
    """A file that reads as if its header had been corrected."""

    def __init__(self, path: Path, correction: containers.Correction) -> None:
        super().__init__(path)
        self.correction = correction

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = super().readinto(buffer) or 0
        for position, byte in enumerate(self.correction.content, self.correction.position):
            if start <= position < start + count:
                memoryview(buffer)[position - start] = byte
        return count


class SndfileReader:
    """Reads a file, with the size of its `sound` corrected if need be."""

    def __init__(self, path: Path, sound: containers.SoundChunk | None = None) -> None:
        self.path = path
        self.sound = sound or containers.SoundChunk()
        with self._open() as file:
            duration = file.frames / file.samplerate
            self.header = Header(file.samplerate, file.channels, duration, self.sound.cut_off, file.comment)
            self.is_lossy = file.format == "OGG"
            self.reads_whole = not file.subtype.startswith("MPEG")  # whose length it only guesses

    @contextmanager
    def _open(self) -> Iterator[soundfile.SoundFile]:
        with ExitStack() as stack:
            correction = self.sound.correction
            source = stack.enter_context(_CorrectedFile(self.path, correction)) if correction else self.path
            yield stack.enter_context(soundfile.SoundFile(source))

    def blocks(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        """Those samples as float32 `[N,channels]`, a block at a time."""
        try:
            with self._open() as file:
                if stop is None and file.format == "FLAC":
                    self._refuse_joined_flacs()
                stop = file.frames if stop is None else min(stop, file.frames)
                # In the last page of an Ogg file, libsndfile seeks to the wrong sample.
                target = min(start, file.frames - LONGEST_OGG_PAGE) if file.format == "OGG" else start
                position = file.seek(target) if 0 < target < stop and file.seekable() else 0
                while start < stop and position < stop:
                    block = file.read(min(BLOCK_SAMPLES // file.channels, stop - position), "float32", always_2d=True)
                    # libsndfile skips a damaged Ogg page, which shifts every later time, and only notes it in its log.
                    if not len(block) or "reports a hole" in file.extra_info:
                        raise InputError(f"{self.path}: damaged; a part of its sound cannot be read.")
                    yield block[max(start - position, 0) :]
                    position += len(block)
        except soundfile.LibsndfileError as error:
            raise InputError(f"{self.path}: damaged ({error.error_string})") from error

    def _refuse_joined_flacs(self) -> None:
        """Only the first would be read. This takes a pass over the bytes, so it waits until they are all wanted."""
        with self.path.open("rb") as file:
            previous = b""
            file.seek(1)
            while content := file.read(BLOCK_SAMPLES):
                if FLAC_START in previous + content:
                    raise InputError(f"{self.path}: is FLAC files joined byte by byte. Join them in an audio editor.")
                previous = content[-len(FLAC_START) :]
