"""`pmam init`: a data file from a folder of recordings and their label files."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

from pmam_plugin.audio.decoding import audio_header
from pmam_plugin.audio.finding import AudioFolder, report_passed_over
from pmam_plugin.corpus import checks
from pmam_plugin.corpus.data_file import (
    DATA_FILE_NAME,
    DataOptions,
    Source,
    corpus_folder,
    relative_path,
    write_data_file,
)
from pmam_plugin.corpus.duplicates import originals_of, sketch_all
from pmam_plugin.corpus.splits import kind_of
from pmam_plugin.errors import Faults, InputError, some_of
from pmam_plugin.labels.annotations import Annotations
from pmam_plugin.labels.class_names import ClassNames, Mark
from pmam_plugin.labels.desed import ids_of, report_points, write_timed
from pmam_plugin.labels.events import TimedLabels
from pmam_plugin.labels.formats import LABEL_SUFFIXES
from pmam_plugin.labels.tables import write_table
from pmam_plugin.labels.tags import write_weak
from pmam_plugin.prepare.earlier import SPARE, SPLITS, Earlier, keep_a_copy
from pmam_plugin.prepare.split import Assignment, Splitter, check_shares, related

log = logging.getLogger(__name__)

TIMED_SPLITS: dict[Assignment, str] = {"training": "strong", "validation": "synth_val", "test": "test"}


def initialise(
    folder: Path,
    labels: Sequence[Path],
    out: Path,
    *,
    validation: float = 0.15,
    test: float = 0.15,
    group: str | None = None,
    seed: int = 0,
    options: DataOptions | None = None,
    as_tags: bool = False,
    point_seconds: float | None = None,
) -> Path:
    """Write data.yaml and its tables. One error names all the bad files and rows, and then nothing is written.

    Args:
        folder: Holds the recordings, at any depth.
        labels: Label files, or folders of them.
        out: A new or empty folder, or that of an earlier call, whose recordings then keep their roles.
        validation: The share of the recordings with timed labels to hold out for validation.
        test: Likewise.
        group: A regular expression. Recordings whose paths give it the same match stay together.
        seed: For the split.
        options: The channel goes into data.yaml. Classes and columns are applied to the tables.
        as_tags: Whether a table with no onset or offset is one of tags, whatever numbers it holds.
        point_seconds: The length to give to events that have none.

    Returns:
        The path of data.yaml.
    """
    options = options or DataOptions()
    check_shares(validation, test)
    audio = AudioFolder(folder, any_depth=True)
    others = [path for path in audio.listing.others if not labels or path.suffix.lower() not in LABEL_SUFFIXES]
    report_passed_over(folder, others)
    if not audio.files:
        raise InputError(f"{folder}: is not a folder that holds audio files.")
    earlier = Earlier.read(out, audio)
    channel = options.channel or earlier.options.channel
    same_source = _same_source(audio, group) if group else []

    names = ClassNames(wanted=options.only_classes, merged=options.merge_classes)
    annotations = Annotations(audio, names, options.columns, as_tags)
    recordings = _read_and_check(annotations, labels, channel, earlier.decoded)
    timed = dict(annotations.timed)
    if point_seconds:
        timed = {path: _with_points_as_events(found, point_seconds, path) for path, found in timed.items()}
    report_points({audio.name_of(path): found for path, found in timed.items()}, folder)
    earlier.check_nothing_lost(timed, annotations.tags.keys(), out)

    families = same_source + _same_sound(recordings, sorted(timed), channel)
    assignments = _assignments(Splitter(related(audio.files, families), validation, test, seed), annotations, earlier)
    splits = _split(recordings, assignments, timed.keys(), annotations.tags.keys())
    classes_of = annotations.rounds[-1]
    classes = {split: {name for path in splits[split] for name in classes_of[path]} for split in TIMED_SPLITS.values()}
    _report_absent_classes(classes, {"synth_val": validation, "test": test})
    tags = {tag for path in splits["weak"] for tag in annotations.tags[path] if isinstance(tag, str)}
    for path in splits["synth_val"] + splits["test"]:
        timed[path] = _with_only_known_classes(timed[path], classes["strong"] | tags, path)
    _write(out, audio, splits, timed, annotations.tags, earlier.options.model_copy(update={"channel": channel}))
    return out / DATA_FILE_NAME


def _read_and_check(
    annotations: Annotations, labels: Sequence[Path], channel: int | None, decoded: Set[Path]
) -> list[Path]:
    """Returns the recordings that can be used. A bad one that has no labels is only left out, as nothing is lost."""
    audio = annotations.audio
    faults = Faults()
    with faults.collecting():
        annotations.read(labels)
        _check_coverage(annotations)
        annotations.names.check_choices("--classes or --merge")
    bad = checks.undecodable([path for path in audio.files if path not in decoded], channel)
    recordings = [path for path in audio.files if path not in bad]
    for path in recordings:
        with faults.collecting():
            checks.check_header(path, audio_header(path), channel)
    with faults.collecting():
        ids_of(map(audio.name_of, recordings), audio.path)
    for path, error in bad.items():
        if path in annotations.timed or path in annotations.tags or not recordings:
            faults.add(error)
        else:
            log.warning("%s It has no labels, and is left out.", error)
    faults.raise_any()
    return recordings


def _check_coverage(annotations: Annotations) -> None:
    missing = sorted(annotations.missing)
    if len(missing) > len(annotations.timed.keys() | annotations.tags.keys()):
        raise InputError(f"{annotations.audio.path}: lacks most of the labelled recordings: {some_of(missing)}.")
    if missing:
        log.warning(
            "%d labelled recordings are not in the folder, and are left out: %s.", len(missing), some_of(missing)
        )
    faults = Faults()
    for path, labels in annotations.timed.items():
        tags = {tag for tag in annotations.tags.get(path, ()) if isinstance(tag, str)}
        untimed = tags - {event.label for event in labels.events + labels.points}
        if untimed and not labels.annotated:  # outside annotated stretches there may be anything
            faults.add(
                InputError(f"{path}: has timed labels, and also tags that they lack: {some_of(sorted(untimed))}.")
            )
    faults.raise_any()


def _with_points_as_events(labels: TimedLabels, seconds: float, recording: Path) -> TimedLabels:
    events = [
        point._replace(onset=max(point.onset - seconds / 2, 0), offset=point.onset + seconds / 2)
        for point in labels.points
    ]
    lengthened = TimedLabels(events).ending_by(audio_header(recording).duration)
    return replace(labels, events=labels.events + lengthened.events, points=[])


def _written_tags(tags: set[str | Mark]) -> list[str]:
    classes = [tag for tag in tags if isinstance(tag, str)]
    return [*classes, Mark.UNKNOWN.value] if Mark.UNKNOWN in tags else classes


def _same_source(audio: AudioFolder, group: str) -> list[list[Path]]:
    try:
        pattern = re.compile(group)
    except re.error as error:
        raise InputError(f"--group: '{group}' is not a regular expression ({error}).") from error
    by_match = defaultdict(list)
    for path in audio.files:
        match = pattern.search(audio.name_of(path))
        if not match:
            raise InputError(f"--group: '{group}' matches nothing in {audio.name_of(path)}.")
        by_match[match.groups() or match[0]].append(path)
    return list(by_match.values())


def _same_sound(recordings: Sequence[Path], timed: Sequence[Path], channel: int | None) -> list[list[Path]]:
    """Only recordings with timed labels can be held out, so only their copies matter."""
    if not timed:
        return []
    copies = originals_of(recordings, timed, sketch_all(recordings, channel), channel)
    return [[path, *originals] for path, originals in copies.items()]


def _assignments(splitter: Splitter, annotations: Annotations, earlier: Earlier) -> dict[Path, Assignment]:
    """A new folder takes the rounds of suggestions one by one, and so gets the splits that it would have had."""
    if earlier.assignments:
        return splitter.with_labels(annotations.rounds[-1], earlier.assignments)
    assignments = {} if annotations.rounds[0] or annotations.tags else splitter.without_labels()
    for classes_of in annotations.rounds:
        assignments = splitter.with_labels(classes_of, assignments)
    return assignments


def _split(
    recordings: Sequence[Path], assignments: Mapping[Path, Assignment], timed: Set[Path], tagged: Set[Path]
) -> dict[str, list[Path]]:
    """The relatives of held-out recordings cannot be trained on."""
    splits: dict[str, list[Path]] = {name: [] for name in (*SPLITS, SPARE)}
    left_out = []
    for path in sorted(recordings):
        assignment = assignments[path]
        if path in timed:
            splits[TIMED_SPLITS[assignment]].append(path)
        elif assignment not in ("training", "spare"):
            left_out.append(path.name)
        elif path in tagged:
            splits["weak"].append(path)
        else:
            splits["unlabeled" if assignment == "training" else SPARE].append(path)
    if left_out:
        log.info("Left out, as they share a source with held-out recordings: %s.", some_of(left_out))
    if splits[SPARE]:
        log.info("%d recordings are kept spare, for validation and test once they have labels.", len(splits[SPARE]))
    return splits


def _report_absent_classes(classes: Mapping[str, Set[str]], shares: Mapping[str, float]) -> None:
    for split, share in shares.items():
        absent = set().union(*classes.values()) - classes[split]
        if share and absent:
            log.warning("Too few recordings to put every class in %s; it lacks %s.", split, some_of(sorted(absent)))


def _with_only_known_classes(labels: TimedLabels, known: Set[str], recording: Path) -> TimedLabels:
    """A held-out recording stays so when it is given a class that nothing trains, which cannot be scored yet."""
    new = [event for event in labels.events if event.label not in known]
    if new:
        names = some_of(sorted({event.label for event in new}))
        log.warning("%s: is held out, and no training recording has %s, which counts as Unknown.", recording, names)
    return replace(
        labels,
        events=[event for event in labels.events if event.label in known],
        unknown=labels.unknown + [(event.onset, event.offset) for event in new],
    )


def _write(
    out: Path,
    audio: AudioFolder,
    splits: Mapping[str, Sequence[Path]],
    timed: Mapping[Path, TimedLabels],
    tags: Mapping[Path, set[str | Mark]],
    options: DataOptions,
) -> None:
    audio_folder = relative_path(audio.path.resolve(), out.resolve())
    filled = {split: paths for split, paths in splits.items() if paths}
    keep_a_copy(out)
    with corpus_folder(out) as draft:
        sources = {}
        for split, paths in filled.items():
            table = draft / f"{split}.tsv"
            if split in ("unlabeled", SPARE):
                write_table(table, ["filename"], [[audio.name_of(path)] for path in paths])
            elif split == "weak":
                write_weak(table, {audio.name_of(path): _written_tags(tags[path]) for path in paths})
            else:
                write_timed(table, {audio.name_of(path): timed[path] for path in paths})
            if split != SPARE:
                sources[split] = Source(audio_folder, kind_of(split).labelling, Path(table.name))
        write_data_file(draft, sources, options)
    for split in splits.keys() - filled.keys():
        (out / f"{split}.tsv").unlink(missing_ok=True)
