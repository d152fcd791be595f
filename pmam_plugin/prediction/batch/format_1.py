"""Going on with a folder of format 1, which knew recordings by their paths and kept no record of its files."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from pmam_plugin.errors import InputError
from pmam_plugin.files import file_stamp, read_text
from pmam_plugin.labels.tables import write_table
from pmam_plugin.prediction.batch import formats
from pmam_plugin.prediction.batch.journal import Entry, Journal
from pmam_plugin.prediction.batch.origins import Origins
from pmam_plugin.prediction.batch.outputs import Outputs
from pmam_plugin.terminal import progress


def upgrade(folder: Path, journal: Journal, outputs: Outputs, classes: Sequence[str]) -> list[str]:
    """Learn which files are untouched, and the sounds of the recordings. Returns the classes in the tables' order."""
    entries = journal.entries()
    done = [entry for entry in entries if entry.is_done]
    header = read_text(folder / formats.COUNTS).partition("\n")[0] if (folder / formats.COUNTS).exists() else ""
    columns = sorted(classes, key=lambda name: f"{header}\t".find(f"\t{name}\t"))
    event_rows = (row[:5] for row in formats.event_rows(done, Origins()))
    failures = [(entry.recording.name, entry.fault) for entry in entries if entry.fault]
    outputs.adopt(formats.EVENTS, write_table, formats.EVENT_COLUMNS[:5], event_rows)
    outputs.adopt(formats.COUNTS, formats.write_counts, done, columns)
    outputs.adopt(formats.SELECTIONS, formats.write_raven_sequence, done)
    outputs.adopt(formats.FAILED, write_table, formats.FAILURE_COLUMNS, failures)
    for entry in progress(done, "earlier files"):
        for kind in formats.LABEL_FORMATS:
            outputs.adopt(formats.own_file(kind, entry.recording), formats.WRITERS[kind], entry)
        with suppress(InputError):
            if entry.stamp == file_stamp(entry.recording.path):
                journal.append(Entry.before_scoring(entry.recording).with_results_of(entry))
    return columns


class Unidentified:
    """The recordings that had left their places by the upgrade. If one comes back, only its events can tell."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._by_clue: dict[object, list[Entry]] = defaultdict(list)
        for entry in entries:
            if entry.is_done and not entry.identity:
                for clue in _clues(entry):
                    self._by_clue[clue].append(entry)
        self._found: set[str] = set()

    def recognise(self, scored: Entry) -> Entry | None:
        """The earlier entry of a recording that has just been scored, if it has one."""
        for clue in _clues(scored):
            for earlier in self._by_clue.get(clue, ()):
                if earlier.recording.name not in self._found and _agree(earlier, scored):
                    self._found.add(earlier.recording.name)
                    return earlier
        return None


def _clues(entry: Entry) -> list[object]:
    return [tuple(entry.stamp), entry.recording.path.stem]


def _agree(first: Entry, second: Entry) -> bool:
    """Recorders on one schedule share names, sizes and dates. Another machine's rounding moves a few events."""
    ours, theirs = ({event[:3] for event in entry.events} for entry in (first, second))
    if not ours | theirs:
        return first.stamp == second.stamp
    return first.duration == second.duration and 2 * len(ours & theirs) >= len(ours | theirs)
