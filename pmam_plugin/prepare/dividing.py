"""Which split each of a project's recordings is in, and which of them belong together."""

import itertools
import re
from collections import defaultdict
from collections.abc import Collection

from pmam_plugin.audio.decoding import audio_header
from pmam_plugin.corpus.duplicates import originals_of, sketch_all
from pmam_plugin.errors import InputError, some_of
from pmam_plugin.labels.claims import WHOLE, Claim, Label, by_recording
from pmam_plugin.labels.events import Stretch
from pmam_plugin.labels.matching import Catalogue
from pmam_plugin.prepare.history import ProjectLabels
from pmam_plugin.prepare.project import Project
from pmam_plugin.prepare.split import Splitter, cuts_between, related, roles_in

FEW_RECORDINGS = 4  # whole ones of so few cannot come near the shares


def parts_of(project: Project, identity: str) -> dict[str, Stretch]:
    """The stretches of a recording that is shared out, by their own identities. Empty for any other."""
    cuts = project.recordings[identity].cuts
    return {f"{identity}:{number}": stretch for number, stretch in enumerate(itertools.pairwise(cuts))}


def divide(
    project: Project, catalogue: Catalogue, labelled: ProjectLabels, channel: int | None, *, regroup: bool
) -> None:
    """Record an assignment for the recordings that are new, or that were spare and now have labels.

    Args:
        project: Has all the recordings that are there.
        catalogue: Their files.
        labelled: Their labels.
        channel: The one that is used, if they are not mixed.
        regroup: Whether `--group` has changed.
    """
    options = project.options
    timed = by_recording(claim for claim in labelled.claims if claim.is_timed)
    units = {identity: list(parts_of(project, identity)) or [identity] for identity in project.recordings}
    undecided = {identity for identity in catalogue.paths if not roles_in(units[identity], project.assignments)}
    families = _same_source(project, catalogue, regroup) + _same_sound(catalogue, undecided, timed.keys(), channel)
    relatives = related(project.recordings, families)
    are_few = len(timed) <= FEW_RECORDINGS and timed.keys() <= undecided & by_recording(labelled.steps[0]).keys()
    if are_few and (options.validation or options.test) and not options.group:
        for identity in (group[0] for group in relatives if len(group) == 1 and group[0] in timed):
            events = [label.stretch for claim in timed[identity] for label, _ in _events(claim, labelled)]
            project.recordings[identity].cuts = cuts_between(events, audio_header(catalogue.paths[identity]).duration)
            units[identity] = list(parts_of(project, identity)) or [identity]

    groups: list[list[str]] = []
    for group in relatives:
        members = [unit for identity in group for unit in units[identity]]
        if regroup and len(group) > 1 and len(roles_in(members, project.assignments)) > 1:
            named = some_of(project.recordings[identity].name for identity in group)
            raise InputError(
                f"{named} belong together, but are in different splits. Choose a new folder to start again."
            )
        groups += [members] if len(group) > 1 else [[unit] for unit in members]
    splitter = Splitter(groups, options.validation, options.test, options.seed)
    if not (project.assignments or labelled.steps[0]):
        project.assignments = splitter.without_labels()
    # A new folder takes the rounds one by one, and so gets the splits that it would have had.
    events_by_unit: dict[str, list[str]] = {}
    for step in labelled.steps if not timed.keys() - undecided else [labelled.claims]:
        for claim in (claim for claim in step if claim.is_timed):
            for unit, (onset, offset) in (parts_of(project, claim.recording) or {claim.recording: WHOLE}).items():
                found = [name for label, name in _events(claim, labelled) if onset <= label.onset < offset]
                events_by_unit.setdefault(unit, []).extend(found)
        project.assignments = splitter.with_labels(events_by_unit, project.assignments)


def _events(claim: Claim, labelled: ProjectLabels) -> list[tuple[Label, str]]:
    return [(label, name) for label, name in set(claim.meanings(labelled.sought.names)) if isinstance(name, str)]


def _same_source(project: Project, catalogue: Catalogue, regroup: bool) -> list[list[str]]:
    """A recording stays in its first group. A new one also joins those that were moved beside it."""
    group = project.options.group
    try:
        pattern = re.compile(group)
    except re.error as error:
        raise InputError(f"--group: '{group}' is not a regular expression ({error}).") from error
    first_seen, now, with_new = defaultdict(list), defaultdict(list), set()
    for identity, recording in project.recordings.items():
        match = pattern.search(recording.name) if group else None
        key = repr(match.groups() or match[0]) if match else None
        if regroup or recording.group is None:
            if group and key is None and identity in catalogue.paths:
                raise InputError(f"--group: '{group}' matches nothing in {recording.name}.")
            recording.group = key
            with_new.add(key)
        first_seen[recording.group].append(identity)
        now[key].append(identity)
    return [family for key, family in first_seen.items() if key] + [now[key] for key in with_new if key]


def _same_sound(
    catalogue: Catalogue, undecided: Collection[str], timed: Collection[str], channel: int | None
) -> list[list[str]]:
    """Only recordings with timed labels can be held out, so only their copies matter, and only while one can move."""
    if not (timed and undecided):
        return []
    identities = {path: identity for identity, path in sorted(catalogue.paths.items())}
    sketches = sketch_all(list(identities), channel)
    free = [path for path, identity in identities.items() if identity in undecided]
    settled = [path for path, identity in identities.items() if identity not in undecided]
    copies = originals_of(free, [path for path in identities if identities[path] in timed], sketches, channel)
    copies |= originals_of(settled, [path for path in free if identities[path] in timed], sketches, channel)
    return [[identities[path] for path in (copy, *originals)] for copy, originals in copies.items()]
