"""Converted audio on disk, shared by all runs.

An entry is one file: the 16-bit samples, then a JSON description, then that description's length in four bytes.
"""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from pmam_plugin.audio.decoding import BLOCK_SAMPLES, Converter, audio_header, read_stretch, stream_audio
from pmam_plugin.audio.identity import LONGEST_READ_WHOLE, recording_identity
from pmam_plugin.audio.similarity import sketch_of
from pmam_plugin.errors import InputError
from pmam_plugin.files import file_stamp, fingerprint, replacing, write_text

CACHE_FORMAT = 4
PCM = np.dtype("<i2")
LENGTH_BYTES = 4


@dataclass(frozen=True)
class CachedAudio:
    """One recording as 16-bit samples, scaled to its own peak so that quiet ones lose nothing."""

    file: Path
    samples: int
    scale: float
    digest: str
    """Of the converted samples, so that moving or touching the original redoes no training."""
    sketch: bytes = field(default=b"", repr=False)
    """Of the original, for finding its copies."""

    def read(self, start: int, stop: int) -> np.ndarray:
        """The samples from `start` up to `stop`, or up to the end, as float32."""
        pcm = np.empty(max(min(stop, self.samples) - start, 0), PCM)
        with self.file.open("rb") as file:
            file.seek(start * PCM.itemsize)
            if file.readinto(pcm.data) < pcm.nbytes:
                raise InputError(f"{self.file}: this cache entry was cut off while in use. Run the command again.")
        return pcm * np.float32(self.scale)

    def blocks(self) -> Iterator[np.ndarray]:
        """All the samples, a block at a time."""
        return (self.read(start, start + BLOCK_SAMPLES) for start in range(0, self.samples, BLOCK_SAMPLES))


def cached_audio(
    path: Path,
    sample_rate: int,
    cache_dir: Path,
    excerpts: Sequence[tuple[float, float]] = (),
    channel: int | None = None,
) -> CachedAudio:
    """Convert a file to mono at `sample_rate`, unless the cache holds a sound entry for that recording.

    An entry is read through to check it, so keep the result instead of asking for every crop.

    Args:
        path: The recording.
        sample_rate: To convert it to.
        cache_dir: The cache.
        excerpts: Onsets and offsets in seconds. If there are any, only they are converted, and stored end to end.
        channel: Counted from 1. By default the channels are mixed.
    """
    header = audio_header(path)
    # An edit to a long file can miss the probes that its identity is taken from.
    stamp = file_stamp(path) if header.duration * header.sample_rate > LONGEST_READ_WHOLE else None
    name = fingerprint(CACHE_FORMAT, recording_identity(path), header.sample_rate, stamp, excerpts, channel)
    file = cache_dir / f"audio-{sample_rate}" / name[:2] / f"{name}.pcm"
    if entry := _read_entry(file):
        return entry
    if excerpts:
        blocks = _convert_excerpts(path, sample_rate, excerpts, channel)
    else:
        blocks = stream_audio(path, sample_rate, channel)
    return _write_entry(file, blocks, sketch_of(path, channel))


def release_unused(cache_dir: Path, run_folder: Path, in_use: Iterable[CachedAudio]) -> None:
    """Note the entries that a run uses now. Delete those that it used before, unless another run uses them."""

    def listed(file: Path) -> set[str]:
        return set(re.findall(r"audio-\d+/\w+/\w+\.pcm", file.read_text(encoding="ascii", errors="replace")))

    own = cache_dir / "runs" / f"{fingerprint(str(run_folder.resolve()))}.txt"
    before = listed(own) if own.exists() else set()
    write_text(own, "\n".join(audio.file.relative_to(cache_dir).as_posix() for audio in in_use))
    for name in before.difference(*map(listed, own.parent.glob("*.txt"))):
        (cache_dir / name).unlink(missing_ok=True)


def _convert_excerpts(
    path: Path, sample_rate: int, excerpts: Sequence[tuple[float, float]], channel: int | None
) -> Iterator[np.ndarray]:
    """Each has exactly its length in samples, with silence where the file ends early."""
    source_rate = audio_header(path).sample_rate
    for onset, offset in excerpts:
        converted = Converter(source_rate, sample_rate, path)(read_stretch(path, onset, offset, channel), last=True)
        length = round((offset - onset) * sample_rate)
        yield np.pad(converted[:length], (0, max(length - len(converted), 0)))


def _read_entry(file: Path) -> CachedAudio | None:
    """None for an entry that is absent or damaged."""
    try:
        with file.open("rb") as entry:
            end = entry.seek(-LENGTH_BYTES, os.SEEK_END)
            length = int.from_bytes(entry.read(), "little")
            entry.seek(end - length)
            description = json.loads(entry.read(min(length, BLOCK_SAMPLES)))
            sketch = bytes.fromhex(description.pop("sketch"))
            audio = CachedAudio(file, sketch=sketch, **description)
            return audio if _digest(entry, audio.samples, audio.scale) == audio.digest else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _write_entry(file: Path, blocks: Iterable[np.ndarray], sketch: bytes) -> CachedAudio:
    with replacing(file) as draft, draft.open("w+b") as entry:
        scale = _write_samples(entry, blocks, file.parent)
        samples = entry.tell() // PCM.itemsize
        audio = CachedAudio(file, samples, scale, _digest(entry, samples, scale), sketch)
        facts = {"samples": samples, "scale": scale, "digest": audio.digest, "sketch": sketch.hex()}
        description = json.dumps(facts).encode()
        entry.seek(0, os.SEEK_END)
        entry.write(description + len(description).to_bytes(LENGTH_BYTES, "little"))
    return audio


def _write_samples(entry: IO[bytes], blocks: Iterable[np.ndarray], scratch: Path) -> float:
    """Returns their scale. That is known only at the end, so a long recording waits on disk and not in memory."""
    block_bytes = BLOCK_SAMPLES * np.dtype(np.float32).itemsize
    with tempfile.SpooledTemporaryFile(block_bytes, dir=str(scratch)) as waiting:
        peak = np.float32(1e-20)
        for block in blocks:
            peak = np.abs(block).max(initial=peak)
            waiting.write(block.data)
        scale = float(peak) / np.iinfo(PCM).max
        waiting.seek(0)
        while floats := waiting.read(block_bytes):
            entry.write(np.rint(np.frombuffer(floats, np.float32) / scale).astype(PCM).data)
    return scale


def _digest(entry: IO[bytes], samples: int, scale: float) -> str:
    digest = hashlib.sha256()
    entry.seek(0)
    for start in range(0, samples, BLOCK_SAMPLES):
        digest.update(entry.read(min(BLOCK_SAMPLES, samples - start) * PCM.itemsize))
    return fingerprint(digest.hexdigest(), scale)
