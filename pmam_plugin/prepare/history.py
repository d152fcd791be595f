"""A project's labels: what its label files say now, and what it keeps of those that are gone."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from pmam_plugin.audio.finding import find_files
from pmam_plugin.errors import Faults, InputError, some_of, suggestion
from pmam_plugin.labels.annotations import LabelReader
from pmam_plugin.labels.claims import Claim, ClassesLookedFor, by_recording, remainder
from pmam_plugin.labels.class_names import AnnotatedFor, ClassNames, Mark
from pmam_plugin.labels.formats import LABEL_SUFFIXES
from pmam_plugin.labels.matching import Catalogue
from pmam_plugin.prepare.project import Project

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ProjectLabels:
    """The claims about the recordings that are there, and which classes they looked for."""

    steps: list[list[Claim]]
    """The ordinary labels, and then each round of suggestions."""
    sought: ClassesLookedFor

    @property
    def claims(self) -> list[Claim]:
        """Of all the steps."""
        return [claim for step in self.steps for claim in step]


def update_labels(project: Project, catalogue: Catalogue, channel: int | None) -> ProjectLabels:
    """Read all the project's label files again, and record what they say. One error names all that is bad."""
    options = project.options
    names = ClassNames(wanted=options.only_classes, merged=options.merge_classes, keep_case=options.keep_case)
    reader = LabelReader(catalogue, names, project.claims, channel, options.point_seconds)
    steps = reader.read({path: layout for path, layout in project.sources.items() if not _is_gone(path, project)})
    live = [claim for step in steps for claim in step]
    present = by_recording(live)
    kept = [rest for claim in project.claims if (rest := remainder(claim, present[claim.recording], names))]
    _date_claims(project, steps, names)
    project.claims = live + kept

    usable = [claim for claim in kept if claim.recording in catalogue.paths]
    gone = {project.recordings[claim.recording].name for claim in kept if claim.recording not in catalogue.paths}
    _report_missing(reader, gone or reader.gone, len(by_recording(live + usable)))
    if usable:
        files = some_of(dict.fromkeys(claim.file for claim in usable))
        log.warning("Labels that were read from %s are no longer there, and are kept. --forget drops them.", files)
    names.check_choices("--classes or --merge")
    names.report_merged_cases("The labels", "--keep-case")
    labelled = ProjectLabels([steps[0] + usable, *steps[1:]], _classes_looked_for(project, names))
    _check_tags(labelled.claims, names)
    labelled.sought.check_agreement(live)
    _report_classes(labelled)
    return labelled


def forget_labels(project: Project, paths: Collection[Path]) -> None:
    """Drop those label files or folders, with all that was read from them."""
    for path in paths:
        sources = {source: layout for source, layout in project.sources.items() if not source.is_relative_to(path)}
        claims = [claim for claim in project.claims if not claim.file.is_relative_to(path)]
        if len(sources) == len(project.sources) and len(claims) == len(project.claims):
            raise InputError(f"--forget: no labels were read from {path}. They came from {some_of(project.sources)}.")
        project.sources, project.claims = sources, claims


def _is_gone(source: Path, project: Project) -> bool:
    was_read = any(claim.file.is_relative_to(source) for claim in project.claims)
    return not source.exists() or (was_read and source.is_dir() and not find_files(source, LABEL_SUFFIXES))


def _date_claims(project: Project, steps: Sequence[Sequence[Claim]], names: ClassNames) -> None:
    """A new claim knows every label so far. One that replaces an earlier claim knows only what that one knew."""
    earlier = by_recording(project.claims)
    for step in steps:
        project.labels = list(dict.fromkeys([*project.labels, *(one.text for claim in step for one in claim.labels)]))
        for claim in step:
            replaced = [old for old in earlier[claim.recording] if old.file == claim.file] or [
                old for old in earlier[claim.recording] if remainder(old, [claim], names) is None
            ]
            claim.labels_known = min((old.labels_known for old in replaced), default=len(project.labels))


def _classes_looked_for(project: Project, names: ClassNames) -> ClassesLookedFor:
    """A class that is only said to have been looked for, and has no label, may be mistyped."""
    classes = set().union(*(claim.classes(names) for claim in project.claims))
    first_used: dict[str, int] = {}
    for place, text in enumerate(project.labels):
        if (name := names.class_of(text)) in classes:
            first_used.setdefault(str(name), place)
    faults = Faults()
    for text in project.options.looked_for:
        if (name := names.class_of(text)) is None:
            faults.add(InputError(f"--looked-for: no label has the class '{text}'. {suggestion(text, classes)}"))
        else:
            first_used[name] = -1
    faults.raise_any()
    return ClassesLookedFor(names, first_used)


def _report_missing(reader: LabelReader, gone: Collection[str], found: int) -> None:
    unmatched = sorted(reader.unmatched)
    if len(unmatched) > found + len(gone):
        raise InputError(f"{reader.catalogue.audio.path}: lacks most of the labelled recordings: {some_of(unmatched)}.")
    if unmatched:
        log.warning("%d labelled recordings are not in the folder: %s.", len(unmatched), some_of(unmatched))
    if gone:
        log.warning(
            "%d labelled recordings are gone, and their labels wait for them: %s. If a file of that name is the same "
            "recording, edited or encoded anew, pass --edited.",
            *(len(gone), some_of(sorted(gone))),
        )


def _check_tags(claims: Sequence[Claim], names: ClassNames) -> None:
    """Outside annotated stretches there may be anything, but whole timed labels must have every tag."""
    faults = Faults()
    for found in by_recording(claims).values():
        timed = [claim for claim in found if claim.is_timed]
        if any(not claim.stretches(names) for claim in timed):
            for claim in found:
                if untimed := claim.classes(names).difference(*(other.classes(names) for other in timed)):
                    lacking = some_of(sorted(untimed))
                    faults.add(
                        InputError(f"{claim.file}: {claim.name} has tags that its timed labels lack: {lacking}.")
                    )
    faults.raise_any()


def _report_classes(labelled: ProjectLabels) -> None:
    sought = labelled.sought
    meanings = {label.text: meaning for claim in labelled.claims for label, meaning in claim.meanings(sought.names)}
    if unwanted := sorted(text for text, meaning in meanings.items() if meaning is Mark.UNWANTED):
        log.info("These labels are background, as --classes does not have them: %s.", some_of(unwanted, 20))
    looked_for = {meaning.label for meaning in meanings.values() if isinstance(meaning, AnnotatedFor)}
    if eventless := sorted(looked_for - sought.first_used.keys()):
        log.warning("No label has the class of these annotated stretches: %s.", some_of(eventless))
    late = {
        name
        for claims in by_recording(labelled.claims).values()
        for claim in claims
        for name in sought.first_used.keys() - sought.looked_for(claim).keys()
        if not any(isinstance(mark, AnnotatedFor) for mark in claim.stretches(sought.names))
    }
    if late:
        log.warning(
            "Some labels were made before these classes had any, so they do not count as absent there: %s. If those "
            "labels do cover a class, name it with --looked-for.",
            some_of(sorted(late), 20),
        )
