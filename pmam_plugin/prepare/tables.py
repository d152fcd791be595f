"""A project's tables and its data file."""

import logging
import tempfile
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

import soundfile
import yaml

from pmam_plugin.audio.decoding import audio_header, open_audio
from pmam_plugin.config.loading import read_yaml
from pmam_plugin.corpus.data_file import DATA_FILE_NAME, PARTS, Source, relative_path, split_keys
from pmam_plugin.corpus.splits import kind_of
from pmam_plugin.errors import some_of
from pmam_plugin.files import fingerprint, read_text, replacing, write_text
from pmam_plugin.labels.claims import WHOLE, by_recording
from pmam_plugin.labels.class_names import Meaning
from pmam_plugin.labels.desed import report_points, write_timed
from pmam_plugin.labels.events import Stretch, TimedLabels
from pmam_plugin.labels.matching import Catalogue
from pmam_plugin.labels.sources import PROJECT_FILE
from pmam_plugin.labels.tables import write_table
from pmam_plugin.labels.tags import write_weak
from pmam_plugin.prepare.dividing import parts_of
from pmam_plugin.prepare.history import ProjectLabels
from pmam_plugin.prepare.project import SPARE, SPLITS, TABLES, Project, keep_a_copy

log = logging.getLogger(__name__)

TIMED_SPLITS = {"training": "strong", "validation": "synth_val", "test": "test"}


@dataclass
class Tables:
    """What each split lists, by file name."""

    timed: dict[str, dict[str, TimedLabels]] = field(default_factory=lambda: {s: {} for s in TIMED_SPLITS.values()})
    tags: dict[str, set[Meaning]] = field(default_factory=dict)
    lists: dict[str, list[str]] = field(default_factory=lambda: {"unlabeled": [], SPARE: []})
    parts: dict[str, tuple[Path, Stretch]] = field(default_factory=dict)
    """Where the files that are cut from long recordings come from."""

    @classmethod
    def of(cls, project: Project, catalogue: Catalogue, labelled: ProjectLabels) -> "Tables":
        """The relatives of held-out recordings cannot be trained on, and are left out."""
        tables = cls()
        sought, claims = labelled.sought, by_recording(labelled.claims)
        trained = _trained_classes(project, labelled)
        left_out = []
        for identity in sorted(catalogue.paths, key=lambda identity: project.recordings[identity].name):
            name, path = project.recordings[identity].name, catalogue.paths[identity]
            assignment = project.assignments.get(identity)
            timed = [claim for claim in claims[identity] if claim.is_timed]
            parts = parts_of(project, identity)
            if timed and (parts or assignment in TIMED_SPLITS):
                duration = audio_header(path).duration
                labels = sought.timed(timed, trained, duration).with_points_lasting(
                    project.options.point_seconds, duration
                )
                for part, stretch in parts.items():
                    part_name = f"{PARTS}/{identity[:8]}/{PurePosixPath(name).stem}_{stretch[0]:g}s.wav"
                    tables.parts[part_name] = (path, stretch)
                    tables.timed[TIMED_SPLITS[project.assignments[part]]][part_name] = labels.between(*stretch)
                if not parts:
                    tables.timed[TIMED_SPLITS[str(assignment)]][name] = labels
            elif timed or parts or assignment not in ("training", "spare"):
                left_out.append(name)
            elif claims[identity]:
                tables.tags[name] = sought.tags(claims[identity], trained)
            else:
                tables.lists["unlabeled" if assignment == "training" else SPARE].append(name)
        if left_out:
            log.warning("Left out, as they share a source with held-out recordings: %s.", some_of(left_out))
        if spare := tables.lists[SPARE]:
            log.info("%d recordings are kept spare, for validation and test once they have labels.", len(spare))
        tables._report(project)
        for split in ("synth_val", "test"):
            tables.timed[split] = {name: _scorable(found, trained, name) for name, found in tables.timed[split].items()}
        return tables

    def _report(self, project: Project) -> None:
        report_points({name: found for table in self.timed.values() for name, found in table.items()}, "The labels")
        classes = {
            split: {e.label for found in table.values() for e in found.events} for split, table in self.timed.items()
        }
        for split, share in (("synth_val", project.options.validation), ("test", project.options.test)):
            if share and (absent := set().union(*classes.values()) - classes[split]):
                log.warning("Too few recordings to put every class in %s; it lacks %s.", split, some_of(sorted(absent)))

    def write(self, folder: Path) -> list[str]:
        """Returns the splits that list anything, which alone get a table."""
        for split, labels in self.timed.items():
            if labels:
                write_timed(folder / TABLES[split], labels)
        if self.tags:
            write_weak(folder / TABLES["weak"], {name: map(str, tags) for name, tags in self.tags.items()})
        for split, names in self.lists.items():
            if names:
                write_table(folder / TABLES[split], ["filename"], [[name] for name in names])
        return [split for split, name in TABLES.items() if (folder / name).exists()]


def _trained_classes(project: Project, labelled: ProjectLabels) -> set[str]:
    trained = set()
    for claim in labelled.claims:
        for unit, (onset, offset) in (parts_of(project, claim.recording) or {claim.recording: WHOLE}).items():
            if project.assignments.get(unit) == "training" or not claim.is_timed:
                meanings = claim.meanings(labelled.sought.names)
                trained |= {name for label, name in meanings if isinstance(name, str) and onset <= label.onset < offset}
    return trained


def _scorable(labels: TimedLabels, trained: Collection[str], recording: str) -> TimedLabels:
    """A held-out recording stays so when it is given a class that nothing trains, which cannot be scored yet."""
    new = [event for event in labels.events if event.label not in trained]
    if new:
        names = some_of(sorted({event.label for event in new}))
        log.warning("%s: is held out, and no training recording has %s, which counts as Unknown.", recording, names)
    events = [event for event in labels.events if event.label in trained]
    return replace(labels, events=events, unknown=labels.unknown + [event[:2] for event in new])


def write_project(out: Path, project: Project, tables: Tables, options: Mapping[str, object]) -> None:
    """The record goes first, so that a call that is cut short loses nothing. `options` go into the data file."""
    assert project.audio
    data_file = out / DATA_FILE_NAME
    before = read_yaml(data_file) if data_file.exists() else {"data": {}}
    own_keys = {f"{split}_{ending}" for split in SPLITS for ending in ("folder", "tsv")}
    block = {key: value for key, value in before["data"].items() if key not in own_keys} | dict(options)
    with tempfile.TemporaryDirectory() as temporary:
        draft = Path(temporary)
        audio = relative_path(project.audio, out.resolve())
        splits = [split for split in tables.write(draft) if split != SPARE]
        sources = {split: Source(audio, kind_of(split).labelling, Path(TABLES[split])) for split in splits}
        content = before | {"data": block | {"project": PROJECT_FILE} | split_keys(sources)}
        texts = {path.name: read_text(path) for path in draft.iterdir()}
    if content != before:
        texts[DATA_FILE_NAME] = yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
    replaced = [out / name for name in {*TABLES.values(), *texts} if (out / name).exists()]
    for path in replaced:
        if not project.is_own(path):
            keep_a_copy(path)
    lasting = [*replaced, data_file] if data_file.exists() and project.is_own(data_file) else replaced
    project.digests = sorted({fingerprint(text) for text in [*texts.values(), *map(read_text, lasting)]})
    project.save(out)
    for name, (recording, stretch) in tables.parts.items():
        if not (out / name).exists():
            _write_part(out / name, recording, stretch)
    for name, text in texts.items():
        write_text(out / name, text)
    for name in set(TABLES.values()) - texts.keys():
        (out / name).unlink(missing_ok=True)


def _write_part(path: Path, recording: Path, stretch: Stretch) -> None:
    reader = open_audio(recording)
    sample_rate, channels = reader.header.sample_rate, reader.header.channels
    with (
        replacing(path) as draft,
        soundfile.SoundFile(draft, "w", sample_rate, channels, "FLOAT", format="RF64") as file,
    ):
        for block in reader.blocks(*(round(time * sample_rate) for time in stretch)):
            file.write(block)
