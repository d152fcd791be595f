"""What must hold of a corpus before anything is trained on it."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from pmam_plugin.audio.decoding import check_channel, stream_audio
from pmam_plugin.audio.header import Header
from pmam_plugin.corpus.class_names import Mark
from pmam_plugin.corpus.contents import Corpus, Recording
from pmam_plugin.corpus.events import Event, TimedLabels
from pmam_plugin.corpus.roles import LEAST_HELD_OUT_FIRST
from pmam_plugin.errors import Faults, InputError, some_of

OVERRUN = 0.25  # seconds; DESED lengthens short events to this, even at the end of a clip
DURATION_TOLERANCE = 1  # seconds
MAX_HOURS = 12  # a recording's frame scores are held in memory
THREADS = 4


def check_header(path: Path, header: Header, channel: int | None) -> None:
    """Refuse a recording that is too long, or that lacks the chosen channel."""
    check_channel(channel, header.channels, path)
    if header.duration > MAX_HOURS * 3600:
        raise InputError(f"{path}: lasts over {MAX_HOURS} hours, the limit for a corpus. Cut it into parts.")


def check_times(labels: TimedLabels, path: Path, header: Header, origin: object) -> None:
    """Refuse labels that reach past their recording. A stretch may end late, as that says nothing false."""
    stretches = {Mark.UNKNOWN: labels.unknown, Mark.ANNOTATED: labels.annotated}
    late = [
        Event(*stretch, mark.value)
        for mark, found in stretches.items()
        for stretch in found
        if stretch[0] >= header.duration
    ]
    late += [
        event for event in labels.events if event.onset >= header.duration or event.offset > header.duration + OVERRUN
    ]
    late += [point for point in labels.points if point.onset > header.duration + OVERRUN]
    ending = "is cut off after" if header.cut_off else "lasts"
    faults = Faults()
    for event in late:
        faults.add(
            InputError(
                f"{origin}: {event.label} from {event.onset:g} s in {path.name} ends at {event.offset:g} s, "
                f"but the recording {ending} {header.duration:.2f} s."
            )
        )
    faults.raise_any()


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

    def fault_of(path: Path) -> InputError | None:
        try:
            for _ in stream_audio(path, None, channel):
                pass
        except InputError as error:
            return error
        return None

    with ThreadPoolExecutor(THREADS) as pool:
        found = tqdm(pool.map(fault_of, paths), "decoding", len(paths), leave=False)
        return {path: error for path, error in zip(paths, found, strict=True) if error}
