"""Reading all the splits of a data file, and joining MAESTRO Real to them as the DCASE 2024 baseline does."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from pmam_plugin.audio.decoding import audio_header
from pmam_plugin.audio.finding import clip_id, find_audio, folded, without_converted
from pmam_plugin.audio.readers.header import NoSoundError
from pmam_plugin.corpus import checks, maestro
from pmam_plugin.corpus.corpus import Corpus, Recording, Split
from pmam_plugin.corpus.data_file import DEFAULT_CLIP_SECONDS, DataFile, DataOptions, Source, class_names
from pmam_plugin.corpus.splits import FURTHER_TEST, kind_of
from pmam_plugin.errors import Faults, InputError
from pmam_plugin.labels.class_names import AnnotatedFor, ClassNames, Mark, Meaning
from pmam_plugin.labels.desed import check_times, ids_of, read_durations, read_list, read_timed, read_weak
from pmam_plugin.labels.events import Event, TimedLabels, merge_overlaps

log = logging.getLogger(__name__)

Labels = TimedLabels | set[Meaning] | None
"""Of one recording: timed, tags, or none."""


def load_corpus(
    data_file: str | Path, classes: Sequence[str] | None = None, only: Collection[str] | None = None
) -> Corpus:
    """Read and check every label and every audio header. One error names all the bad files and rows.

    Args:
        data_file: A YAML file with the baseline's `data:` block.
        classes: By default, those of the training labels.
        only: The splits to read, where "test" includes the further test sets. By default, all but "eval".
    """
    faults = Faults()
    corpus = read_corpus(Path(data_file), faults, classes, only)
    faults.raise_any()
    return with_maestro(corpus, is_whole=only is None)


def read_corpus(
    data_file: Path, faults: Faults, classes: Sequence[str] | None = None, only: Collection[str] | None = None
) -> Corpus:
    """As much of a corpus as can be read, with MAESTRO as it is on disk. What is wrong goes to `faults`."""
    data = DataFile(data_file)
    options = data.options
    names = class_names(options, classes)
    if classes is not None and len(names.spellings) < len(classes):
        raise InputError("classes: lists a class twice.")
    exclusion_list = data.locate("exclude")
    excluded = {folded(clip_id(name)) for name in read_list(exclusion_list)} if exclusion_list else set()

    splits: dict[str, Split] = {}
    for name in data.split_names:
        kind = kind_of(name)
        if kind.role != "training" and names.spellings:
            names.close()
        with faults.collecting():
            if _is_asked_for(name, only) and (source := data.source(name)):
                labels = _read_labels(
                    source, ClassNames(maestro.CLASSES) if kind.is_maestro else names, options, faults
                )
                unwanted = _listed_in(excluded, labels) if kind.role == "training" else []
                splits[name] = _read_split(name, source, labels, unwanted, data, faults)
    if not splits and not faults:
        raise InputError(f"{data_file}: names no audio" + (f" for {' or '.join(only)}." if only else "."))
    if only is None and not faults:
        with faults.collecting():
            names.check_choices(data_file)
        names.report_merged_cases(data_file, "`keep_case: true`")
        if exclusion_list and not any(split.excluded for split in splits.values()):
            log.warning("%s: names no clip of the training splits, so nothing is excluded.", exclusion_list)

    corpus = Corpus(
        clip_seconds=options.audio_max_len or DEFAULT_CLIP_SECONDS,
        classes=tuple(classes or sorted(names.spellings.values())),
        splits=splits,
        embeddings=data.embeddings,
        clip_seconds_given=options.audio_max_len is not None,
        channel=options.channel,
    )
    with faults.collecting():
        checks.check_no_shared_files(corpus)
    return corpus


def _is_asked_for(split: str, only: Collection[str] | None) -> bool:
    if not only:
        return kind_of(split).role != "submission"
    return split in only or (split.startswith(FURTHER_TEST) and "test" in only)


def _listed_in(excluded: set[str], filenames: Collection[str]) -> list[str]:
    """A list may give a clip's path in its folder, or its name alone."""
    ids = {name: folded(clip_id(name)) for name in filenames} if excluded else {}
    return [name for name, clip in ids.items() if clip in excluded or PurePosixPath(clip).name in excluded]


def _read_labels(source: Source, names: ClassNames, options: DataOptions, faults: Faults) -> Mapping[str, Labels]:
    """By file name, for every clip that the split lists."""
    if source.labels is None:
        files = without_converted(find_audio(source.folder))
        return dict.fromkeys(path.relative_to(source.folder).as_posix() for path in files)
    if source.labelling == "strong":
        return read_timed(source.labels, names, options.columns, faults)
    if source.labelling == "weak":
        return read_weak(source.labels, names, options.columns, faults)
    return dict.fromkeys(read_list(source.labels, options.columns, faults))


def _read_split(
    name: str,
    source: Source,
    labels: Mapping[str, Labels],
    excluded: Sequence[str],
    data: DataFile,
    faults: Faults,
) -> Split:
    origin = source.labels or source.folder
    filenames = sorted(labels.keys() - excluded)
    if not filenames and not faults:
        raise InputError(f"{origin}: has no clips" + (" that are not excluded." if excluded else "."))
    folder = data.audio_folder(source)
    paths = {filename: path for filename in filenames if (path := folder.find(filename, origin))}
    missing = tuple(filename for filename in filenames if filename not in paths)
    with faults.collecting():
        checks.check_mostly_present(missing, len(filenames), source.folder, origin)
    with faults.collecting():
        ids_of(filenames, origin)
        checks.check_one_name_each(paths, origin)

    recordings = []
    for filename in sorted(paths, key=clip_id):
        try:
            recordings.append(_read_recording(filename, paths[filename], labels[filename], data.options, origin))
        except InputError as error:
            if isinstance(error, NoSoundError) and source.labels is None:
                log.warning("%s It is passed over.", error)
                filenames.remove(filename)
            else:
                faults.add(error)
    timed = [found for filename in filenames if isinstance(found := labels[filename], TimedLabels)]
    merged_events = sum(len(found.events) - len(merge_overlaps(found.events)) for found in timed)

    durations = {}
    if source.durations:
        with faults.collecting():
            cut_off = {recording.id for recording in recordings if recording.cut_off}
            durations = {
                clip: seconds for clip, seconds in read_durations(source.durations).items() if clip not in cut_off
            }
            checks.check_durations(durations, recordings, source.durations)
    return Split(name, source, tuple(recordings), len(filenames), missing, merged_events, durations, tuple(excluded))


def _read_recording(filename: str, path: Path, labels: Labels, options: DataOptions, origin: object) -> Recording:
    header = audio_header(path)
    checks.check_header(path, header, options.channel)
    recording = Recording(
        clip_id(filename), path, header.duration, sample_rate=header.sample_rate, cut_off=header.cut_off
    )
    if labels is None:
        return recording
    if isinstance(labels, TimedLabels):
        if header.time_expansion > 1 and not (options.times_are_true or options.project):
            raise InputError(
                f"{origin}: has labels for recordings that play {header.time_expansion} times slower than life. If "
                "`pmam init` wrote it, run that again. If not, give true times in it and set `times_are_true: true`."
            )
        check_times(labels, path, header, origin)
        recording = replace(recording, events=tuple(merge_overlaps(labels.events)))
    else:
        recording = replace(recording, tags=tuple(sorted(tag for tag in labels if isinstance(tag, str))))
        whole = (0.0, header.duration)
        looked_for = [Event(*whole, tag.label) for tag in labels if isinstance(tag, AnnotatedFor)]
        labels = TimedLabels(unknown=[whole] if Mark.UNKNOWN in labels else [], annotated_for=looked_for)
    return replace(recording, unjudged=labels.unjudged(header.duration), judged_for=labels.judged_for(header.duration))


def with_maestro(corpus: Corpus, *, is_whole: bool) -> Corpus:
    """Add MAESTRO's classes and its validation split. A corpus that has nothing of it is returned as it is.

    Args:
        corpus: As it was read.
        is_whole: Whether all of the data file's splits were read, as for training.
    """
    splits = dict(corpus.splits)
    classes = list(corpus.classes)
    if not set(maestro.CLASSES) <= set(classes) and not any(split.is_maestro for split in splits.values()):
        return corpus
    if "maestro" in splits:
        classes += [name for name in maestro.CLASSES if name not in classes]
        splits |= _training_and_validation(splits["maestro"], classes)
    elif is_whole and not set(maestro.SCORED_CLASSES) <= set(classes):
        log.warning("real_maestro_val is not used, as the model is not trained on MAESTRO's classes.")
        del splits["maestro_test"]
    elsewhere = {label for split in splits.values() if not split.is_maestro for label in split.classes}
    maestro_only = frozenset(maestro.CLASSES).intersection(classes) - elsewhere
    return replace(corpus, classes=tuple(classes), splits=splits, maestro_only=maestro_only)


def _training_and_validation(split: Split, classes: Collection[str]) -> dict[str, Split]:
    held_out = maestro.held_out_recordings(chunk.id for chunk in split.recordings)
    training, validation = [], []
    for chunk in split.recordings:
        if maestro.locate_chunk(chunk.id).recording in held_out:
            validation.append(chunk)
        else:
            training.append(_with_aliases(chunk, classes))
    parts = {"maestro": replace(split, recordings=tuple(training), listed=split.listed - len(validation))}
    if validation:
        parts["maestro_val"] = Split("maestro_val", split.source, tuple(validation), len(validation))
    return parts


def _with_aliases(chunk: Recording, classes: Collection[str]) -> Recording:
    """In training, an event also counts as the DESED class that it is a kind of."""
    events = chunk.events or ()
    aliased = [
        event._replace(label=maestro.ALIASES[event.label])
        for event in events
        if maestro.ALIASES.get(event.label) in classes
    ]
    return replace(chunk, events=(*events, *aliased))
