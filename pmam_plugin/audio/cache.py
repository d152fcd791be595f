"""Converted audio on disk, shared by all runs."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from pmam_plugin.audio.decoding import BLOCK, stream_audio
from pmam_plugin.files import fingerprint, replacing

CACHE_FORMAT = 1


def default_cache_dir() -> Path:
    return Path(os.environ.get("PMAM_CACHE") or user_cache_path("pmam"))


@dataclass(frozen=True)
class CachedAudio:
    """One recording as 16-bit samples, scaled to its own peak so that quiet ones lose nothing."""

    file: Path
    samples: int
    scale: float
    digest: str  # of the sound, so that moving or touching the original redoes no training

    def read(self, start: int, stop: int) -> np.ndarray:
        with safe_open(self.file, "np") as file:
            return file.get_slice("audio")[start : min(stop, self.samples)] * np.float32(self.scale)

    def blocks(self) -> Iterator[np.ndarray]:
        return (self.read(start, start + BLOCK) for start in range(0, self.samples, BLOCK))


def cached_audio(path: Path, rate: int, cache_dir: Path) -> CachedAudio:
    """Convert `path`, unless that was done since the file last changed."""
    status = path.stat()
    stamp = fingerprint(CACHE_FORMAT, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    name = fingerprint(str(path.resolve()))
    file = cache_dir / f"audio-{rate}" / name[:2] / f"{name}.safetensors"
    try:
        with safe_open(file, "np") as entry:
            if entry.metadata()["stamp"] == stamp:
                return CachedAudio(file, **json.loads(entry.metadata()["audio"]))
    except (FileNotFoundError, SafetensorError):
        pass
    audio = np.concatenate(list(stream_audio(path, rate)))
    scale = float(np.abs(audio).max(initial=1e-20)) / 32767
    pcm = np.rint(np.divide(audio, scale, out=audio), out=audio).astype(np.int16)
    digest = fingerprint(hashlib.sha256(pcm.data).hexdigest(), scale)
    with replacing(file) as draft:
        facts = json.dumps({"samples": len(pcm), "scale": scale, "digest": digest})
        draft.write_bytes(save({"audio": pcm}, {"stamp": stamp, "audio": facts}))
    return CachedAudio(file, len(pcm), scale, digest)
