"""`pmam init`: a data file from a folder of recordings and their label files, kept up to date as both change."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pmam_plugin.audio.decoding import audio_header
from pmam_plugin.audio.finding import AudioFolder, clip_id, find_files, report_passed_over
from pmam_plugin.corpus import checks
from pmam_plugin.corpus.data_file import DATA_FILE_NAME, DataFile, DataOptions
from pmam_plugin.errors import Faults, InputError, some_of
from pmam_plugin.files import require_empty
from pmam_plugin.labels.desed import ids_of
from pmam_plugin.labels.formats import LABEL_SUFFIXES, Layout
from pmam_plugin.labels.matching import Catalogue
from pmam_plugin.prepare.dividing import divide
from pmam_plugin.prepare.history import ProjectLabels, forget_labels, update_labels
from pmam_plugin.prepare.project import SPLITS, TABLES, KnownRecording, Project, ProjectOptions
from pmam_plugin.prepare.split import check_shares
from pmam_plugin.prepare.tables import Tables, write_project

log = logging.getLogger(__name__)


def initialise(
    folder: Path | None,
    labels: Sequence[Path],
    out: Path,
    *,
    layout: Layout | None = None,
    channel: int | None = None,
    forget: Sequence[Path] = (),
    edited: bool = False,
    **options: Any,
) -> Path:
    """Write data.yaml and its tables. One error names all the bad files and rows, and then nothing is written.

    Args:
        folder: Holds the recordings, at any depth. By default as before.
        labels: Label files, or folders of them, besides those that `out` has been given before.
        out: A new or empty folder, or that of an earlier call, whose recordings then keep their splits.
        layout: How to read these `labels`, where they do not say.
        channel: The only one to use, counted from 1. By default as before.
        forget: Label files or folders that were given before, to drop.
        edited: Whether a file that has the name of a recording that is gone is that recording, edited or encoded anew.
        **options: Fields of `ProjectOptions`. Those that are left out or None stay as they were.

    Returns:
        The path of data.yaml.
    """
    project = Project.load(out)
    data_file = out / DATA_FILE_NAME
    is_adopted = data_file.exists() and not project.audio
    if not (project.audio or is_adopted):
        require_empty(out)
    _refuse_changed_tables(project, out)
    if is_adopted:
        project.audio = _audio_folder_in(DataFile(data_file))
    if project.audio and folder and folder.exists() and not find_files(folder):
        labels = [folder, *labels]
        folder = None
    earlier_group = project.options.group
    project.options = _updated(project.options, options)
    forget_labels(project, [path.resolve() for path in forget])
    _add_sources(project, labels, layout or Layout())
    channel = channel or (DataFile(data_file).options.channel if data_file.exists() else None)

    catalogue = _catalogue(project, folder, edited=edited)
    if is_adopted:
        project.adopt_tables(out, catalogue)
    faults = Faults()
    labelled = None
    with faults.collecting():
        labelled = update_labels(project, catalogue, channel)
    _check_audio(project, catalogue, labelled, channel, faults)
    faults.raise_any()
    assert labelled

    _record_names(project, catalogue)
    if is_adopted:
        _spare_unlisted(project, catalogue, data_file)
    divide(project, catalogue, labelled, channel, regroup=project.options.group != earlier_group)
    in_data_file = DataOptions(channel=channel, keep_case=project.options.keep_case).model_dump(exclude_defaults=True)
    write_project(out, project, Tables.of(project, catalogue, labelled), in_data_file)
    return data_file


def _audio_folder_in(data: DataFile) -> Path | None:
    return next((folder.resolve() for split in SPLITS if (folder := data.locate(f"{split}_folder"))), None)


def _refuse_changed_tables(project: Project, out: Path) -> None:
    tables = [out / name for name in TABLES.values() if (out / name).exists()]
    if project.audio and (changed := [table for table in tables if not project.is_own(table)]):
        raise InputError(
            f"{some_of(changed)}: was changed by hand, and would be written anew from the label files. Make the change "
            f"in those ({some_of(project.sources)}), and then move or delete this table."
        )


def _updated(options: ProjectOptions, given: Mapping[str, Any]) -> ProjectOptions:
    """A class's `--merge` replaces only that class's, and `--looked-for` adds to the earlier ones."""
    if unknown := given.keys() - ProjectOptions.model_fields.keys():
        raise TypeError(f"initialise() has no option {some_of(sorted(unknown))}.")
    changes = {name: value for name, value in given.items() if value is not None}
    merges = options.merge_classes | changes.get("merge_classes", {})
    changes["merge_classes"] = {name: labels for name, labels in merges.items() if labels}
    changes["looked_for"] = list(dict.fromkeys([*options.looked_for, *changes.get("looked_for", ())]))
    options = ProjectOptions.model_validate(options.model_dump() | changes)
    check_shares(options.validation, options.test)
    return options


def _add_sources(project: Project, labels: Sequence[Path], layout: Layout) -> None:
    """A source keeps the layout that it was given with. A new one starts from the headers that were named before."""
    headers = {key: name for earlier in project.sources.values() for key, name in earlier.headers.items() if name}
    headers.pop("confidence", None)
    for path in labels:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder.")
        before = project.sources.get(path.resolve(), Layout(headers))
        project.sources[path.resolve()] = Layout(
            before.columns | layout.columns,
            layout.as_tags or before.as_tags,
            layout.label or before.label,
            layout.in_samples or before.in_samples,
        )


def _catalogue(project: Project, folder: Path | None, *, edited: bool) -> Catalogue:
    """The recordings may all have moved to another folder, but must not be left behind in the earlier one."""
    earlier = project.audio or folder
    if earlier is None:
        raise InputError("Name the folder that holds the recordings.")
    audio = AudioFolder(folder or earlier)
    if not audio.files:
        raise InputError(f"{audio.path}: is not a folder that holds audio files.")
    others = [path for path in audio.listing.others if not project.sources or path.suffix.lower() not in LABEL_SUFFIXES]
    report_passed_over(audio.path, others)
    catalogue = Catalogue(audio, project.names, project.edited)
    gone = {one.name: identity for identity, one in project.recordings.items() if identity not in catalogue.paths}
    if edited:
        gone = {clip_id(name): identity for name, identity in gone.items()}
        labelled = {claim.recording for claim in project.claims}
        for name, identity in catalogue.present.items():
            if clip_id(name) in gone and identity not in labelled:
                project.edited[identity] = gone[clip_id(name)]
                project.recordings.pop(identity, None)
                project.assignments.pop(identity, None)
        catalogue = Catalogue(audio, project.names, project.edited)
    elif earlier != audio.path.resolve() and (behind := [name for name in gone if (earlier / name).exists()]):
        raise InputError(
            f"{audio.path}: lacks recordings of this project that are in {project.audio}: {some_of(behind)}. "
            "Keep them all under one folder, or give --out a new one."
        )
    project.audio = audio.path.resolve()
    return catalogue


def _check_audio(
    project: Project, catalogue: Catalogue, labelled: ProjectLabels | None, channel: int | None, faults: Faults
) -> None:
    """Decode the new recordings. A bad one that has no labels is only left out, as nothing is lost."""
    new = [path for identity, path in catalogue.paths.items() if identity not in project.recordings]
    bad = catalogue.unreadable | checks.undecodable(new, channel)
    with_labels = {catalogue.paths[claim.recording] for claim in labelled.claims} if labelled else set()
    catalogue.paths = {identity: path for identity, path in catalogue.paths.items() if path not in bad}
    for path in catalogue.paths.values():
        with faults.collecting():
            checks.check_header(path, audio_header(path), channel)
    for path, error in bad.items():
        if path in with_labels or not catalogue.paths:
            faults.add(error)
        elif labelled:
            log.warning("%s It is left out.", error)


def _record_names(project: Project, catalogue: Catalogue) -> None:
    """Of a recording's copies, the tables list one, and the same one for as long as it is there."""
    for identity in catalogue.paths:
        if (known := project.recordings.get(identity)) and catalogue.present.get(known.name) == identity:
            catalogue.prefer(known.name)
        name = catalogue.audio.name_of(catalogue.paths[identity])
        project.recordings.setdefault(identity, KnownRecording(name=name)).name = name
    ids_of(map(catalogue.audio.name_of, catalogue.paths.values()), catalogue.audio.path)
    project.names = catalogue.identities
    if copies := len(catalogue.present) - len(set(catalogue.present.values())):
        log.info("%d files are copies of others, and each recording is used once.", copies)


def _spare_unlisted(project: Project, catalogue: Catalogue, data_file: Path) -> None:
    """A recording that older tables do not list may have been left out by a `--group` that nothing recorded."""
    log.warning(
        "%s: did not record its options. Give --group, --classes and --merge once more, if it had any.", data_file
    )
    if not project.options.group and {"validation", "test"} & set(project.assignments.values()):
        for identity, path in catalogue.paths.items():
            if path.stat().st_mtime_ns <= data_file.stat().st_mtime_ns:
                project.assignments.setdefault(identity, "spare")
