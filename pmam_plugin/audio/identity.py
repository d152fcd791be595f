"""Knowing a recording by its sound, wherever its file lies and whatever it is called."""

import functools
import hashlib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from platformdirs import user_cache_path

from pmam_plugin.audio.decoding import open_audio
from pmam_plugin.audio.readers.ffmpeg import encoded_packets
from pmam_plugin.audio.readers.opening import Reader
from pmam_plugin.errors import InputError
from pmam_plugin.files import file_stamp, fingerprint
from pmam_plugin.terminal import progress

# Projects and `predict` folders store identities, so nothing that decides one may change.
LONGEST_READ_WHOLE = 1 << 21  # samples
PROBES = 16
PROBE_SAMPLES = 1 << 12
FEWEST_STEPS = 64  # changes of value in a probe; a microphone's own noise makes far more
IDENTITY_DIGITS = 24

THREADS = 4
Result = TypeVar("Result")


def default_cache_dir() -> Path:
    """`$PMAM_CACHE`, or our folder in the user's cache."""
    return Path(os.environ.get("PMAM_CACHE") or user_cache_path("pmam"))


def recording_identity(path: Path) -> str:
    """A digest of a recording's sound, which a move, a new name, a copy or a lossless conversion leaves as it is.

    A long recording is known by its length and by evenly spaced probes, unless a probe is silent.
    Raises `InputError` if the file cannot be read.
    """
    return remembered("identities", path, _identity)


def identify_all(paths: Sequence[Path]) -> tuple[dict[Path, str], dict[Path, InputError]]:
    """The identities of the files that can be read, and what is wrong with the others."""
    return for_each_file(recording_identity, paths, "identifying")


def for_each_file(
    work: Callable[[Path], Result], paths: Sequence[Path], label: str
) -> tuple[dict[Path, Result], dict[Path, InputError]]:
    """Do `work` in threads, under a progress bar with that label. Returns the results, and the files' faults."""

    def attempt(path: Path) -> Result | InputError:
        try:
            return work(path)
        except InputError as error:
            return error

    with ThreadPoolExecutor(THREADS) as pool:
        outcomes = dict(zip(paths, progress(pool.map(attempt, paths), label, total=len(paths)), strict=True))
    faults = {path: outcome for path, outcome in outcomes.items() if isinstance(outcome, InputError)}
    return {path: outcome for path, outcome in outcomes.items() if path not in faults}, faults


def remembered(kind: str, path: Path, compute: Callable[[Path], str]) -> str:
    """A fact about a file, in hexadecimal digits, which the cache keeps for as long as the file is untouched."""
    memo = default_cache_dir() / kind / f"{fingerprint(str(path.absolute().parent))}.txt"
    known = _read_memo(memo)
    stamp = fingerprint(path.name, file_stamp(path, strict=True))
    if stamp not in known:
        known[stamp] = compute(path)
        with suppress(OSError):  # without a cache it is only slower
            memo.parent.mkdir(parents=True, exist_ok=True)
            with memo.open("a", encoding="ascii") as file:
                file.write(f"<{stamp}:{known[stamp]}>\n")
    return known[stamp]


@functools.cache
def _read_memo(memo: Path) -> dict[str, str]:
    """The facts about one folder's files, by stamp. Processes append at once, so a line may be broken."""
    with suppress(OSError, UnicodeDecodeError):
        return dict(re.findall(r"<(\w+):(\w+)>", memo.read_text(encoding="ascii")))
    return {}


def _identity(path: Path) -> str:
    reader = open_audio(path)
    if reader.is_lossy:  # what a decoder makes of it differs between machines in the last bits
        return _digest(encoded_packets(path))
    samples = round(reader.header.duration * reader.header.sample_rate)
    shape = f"{samples} x {reader.header.channels}".encode()
    return _digest(itertools.chain([shape], (block.tobytes() for block in _telling_samples(reader, samples))))


def _telling_samples(reader: Reader, samples: int) -> Iterator[np.ndarray]:
    """Probes of a long recording, if each holds noise that no other recording would share. Otherwise all of it."""
    if samples > LONGEST_READ_WHOLE:
        starts = [(samples - PROBE_SAMPLES) * number // (PROBES - 1) for number in range(PROBES)]
        probes = [np.concatenate(list(reader.blocks(start, start + PROBE_SAMPLES))) for start in starts]
        if all(np.count_nonzero(np.diff(probe, axis=0)) >= FEWEST_STEPS for probe in probes):
            return iter(probes)
    return reader.blocks()


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:IDENTITY_DIGITS]
