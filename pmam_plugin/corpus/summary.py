"""What a corpus holds, for people to read."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from pmam_plugin.corpus.checks import undecodable
from pmam_plugin.corpus.corpus import Corpus, Recording, Split
from pmam_plugin.corpus.duplicates import find_copies
from pmam_plugin.corpus.load import read_corpus, with_maestro
from pmam_plugin.corpus.survey import survey_of
from pmam_plugin.errors import Faults, some_of
from pmam_plugin.labels.events import gaps, total_seconds
from pmam_plugin.terminal import text_table


def describe(corpus: Corpus) -> str:
    """A table of the splits, the classes, and a line on whatever was left out or mended."""
    rows: list[Sequence[object]] = [("split", "clips", "hours", "events", "no events", "missing")]
    notes = []
    for name, split in corpus.splits.items():
        counts = [len(recording.labels) for recording in split.recordings]
        labelled = ("-", "-") if split.source.labelling == "none" else (sum(counts), counts.count(0))
        hours = sum(recording.duration for recording in split.recordings) / 3600
        rows.append((name, len(counts), f"{hours:.2f}", *labelled, len(split.missing)))
        notes += [f"{name}: {note}" for note in _notes(split)]
    classes = f"{len(corpus.classes)} classes: {_listed(corpus.classes)}" if corpus.classes else "No labels"
    return "\n".join([text_table(rows), classes, *notes, *_low_sample_rates(corpus)])


def _low_sample_rates(corpus: Corpus) -> list[str]:
    """A line for each sample rate that is too low for a class, by where that class lies in the other recordings."""
    by_rate = defaultdict(list)
    for split in corpus.splits.values():
        for recording in split.recordings:
            by_rate[recording.sample_rate].append(recording.path.name)
    if len(by_rate) < 2:
        return []
    spectra = survey_of(corpus).spectra
    notes = []
    for rate in sorted(by_rate)[:-1]:
        if above := [name for name, spectrum in spectra.items() if spectrum and spectrum.centre > rate / 2]:
            files = some_of(by_rate[rate])
            notes.append(
                f"At {rate:,} Hz, {some_of(above, 50)} cannot be measured. These files have that rate: {files}"
            )
    return notes


def _listed(classes: Sequence[str]) -> str:
    return ("; " if any("," in name for name in classes) else ", ").join(classes)


def _notes(split: Split) -> list[str]:
    notes = []
    if split.missing:
        notes.append(f"left out, as their audio is missing: {some_of(split.missing)}")
    if split.excluded:
        notes.append(f"{len(split.excluded)} clips left out, as `exclude` lists them: {some_of(split.excluded)}")
    if split.merged_events:
        notes.append(f"{split.merged_events} events merged into overlapping ones of their class")
    if cut_off := [recording.path.name for recording in split.recordings if recording.cut_off]:
        notes.append(f"{len(cut_off)} files are cut off, and what survives is used: {some_of(cut_off)}")
    if unjudged := sum(total_seconds(gaps(one.judged_for_any, one.duration)) for one in split.recordings):
        share = unjudged / sum(recording.duration for recording in split.recordings)
        notes.append(f"{unjudged:.1f} s ({share:.1%}) are unknown or not annotated, and count in no loss and no score")
    if partly := [recording for recording in split.recordings if recording.judged_for]:
        notes.append(f"in {len(partly)} clips, only some of the classes were looked for")
    return notes


def describe_classes(corpus: Corpus) -> str:
    """A table of events, or for weak labels recordings, by class and split."""
    counts = {name: found for name, split in corpus.splits.items() if (found := split.label_counts)}
    rows = [(name, *(found[name] for found in counts.values())) for name in corpus.classes]
    return text_table([("class", *counts), *rows])


def describe_copies(copies: Mapping[str, Sequence[Recording]]) -> list[str]:
    """A line for each split that has copies of held-out clips."""
    return [
        f"{name}: {len(found)} clips are shared with a held-out split, and a run leaves them out of {name}: "
        + some_of(recording.path.name for recording in found)
        for name, found in copies.items()
    ]


def check_corpus(data_file: Path) -> str:
    """Check everything that a run checks about its data, write nothing, and describe what was found."""
    faults = Faults()
    corpus = read_corpus(data_file, faults)
    paths = [recording.path for split in corpus.splits.values() for recording in split.recordings]
    for error in undecodable(paths, corpus.channel).values():
        faults.add(error)
    faults.raise_any()
    corpus = with_maestro(corpus, is_whole=True)
    copies = describe_copies(find_copies(corpus)) or ["No clip is shared between training, validation and test."]
    lines = [describe(corpus), *copies]
    if corpus.classes:
        lines += ["", describe_classes(corpus)]
    return "\n".join(lines)
