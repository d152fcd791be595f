"""What must hold of a corpus before anything is trained on it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pmam_plugin.audio.decoding import check_channel, stream_audio
from pmam_plugin.audio.identity import for_each_file
from pmam_plugin.audio.readers.header import Header
from pmam_plugin.corpus.corpus import Corpus, Recording
from pmam_plugin.corpus.splits import LEAST_HELD_OUT_FIRST
from pmam_plugin.errors import Faults, InputError, some_of

DURATION_TOLERANCE = 1  # seconds
MAX_HOURS = 12  # a recording's frame scores are held in memory


def check_header(path: Path, header: Header, channel: int | None) -> None:
    """Refuse a recording that is too long, or that lacks the chosen channel."""
    check_channel(channel, header.channels, path)
    if header.duration > MAX_HOURS * 3600:
        raise InputError(f"{path}: lasts over {MAX_HOURS} hours, the limit for a corpus. Cut it into parts.")


def check_mostly_present(missing: Sequence[str], listed: int, folder: Path, origin: object) -> None:
    """Some clips are always lost from a downloaded set. Over half suggests the wrong folder."""
    if 2 * len(missing) > listed:
        raise InputError(f"{origin}: {len(missing)} of its {listed} clips are not in {folder}: {some_of(missing)}.")


def check_one_name_each(paths: Mapping[str, Path], origin: object) -> None:
    """Refuse a table that spells one file's name in two ways, as its labels would be split between them."""
    names: dict[Path, str] = {}
    faults = Faults()
    for name, path in paths.items():
        if names.setdefault(path, name) != name:
            faults.add(InputError(f"{origin}: calls one file both '{names[path]}' and '{name}'."))
    faults.raise_any()


def check_durations(durations: Mapping[str, float], recordings: Sequence[Recording], origin: object) -> None:
    """Refuse a table of durations that disagrees with the audio."""
    faults = Faults()
    for recording in recordings:
        given = durations.get(recording.id, recording.duration)
        if abs(given - recording.duration) > DURATION_TOLERANCE:
            name = recording.path.name
            faults.add(InputError(f"{origin}: gives {given:g} s for {name}, which lasts {recording.duration:.2f} s."))
    faults.raise_any()


def check_no_shared_files(corpus: Corpus) -> None:
    """Refuse a file that is in splits of different roles."""
    split_of: dict[Path, str] = {}
    faults = Faults()
    for role in LEAST_HELD_OUT_FIRST:
        own = {r.path.resolve(): name for name in corpus.with_role(role) for r in corpus.splits[name].recordings}
        for path in sorted(own.keys() & split_of.keys()):
            faults.add(
                InputError(f"{path}: is in both {split_of[path]} and {own[path]}, which would inflate the scores.")
            )
        split_of |= own
    faults.raise_any()


def undecodable(paths: Sequence[Path], channel: int | None) -> dict[Path, InputError]:
    """Decode every file to its end. Returns what is wrong with those that fail."""
    return for_each_file(lambda path: sum(map(len, stream_audio(path, None, channel))), paths, "decoding")[1]
