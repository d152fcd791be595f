"""What a run's corpus already says about the recordings: which stretches were gone through, and which are held out."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pmam_plugin.audio.identity import recording_identity
from pmam_plugin.corpus.data_file import DataFile, class_names
from pmam_plugin.corpus.splits import kind_of
from pmam_plugin.labels.claims import WHOLE
from pmam_plugin.labels.desed import read_timed
from pmam_plugin.labels.events import Stretch, TimedLabels
from pmam_plugin.prepare.project import Project


@dataclass(frozen=True)
class ExistingLabels:
    """The timed labels so far."""

    training: dict[Path, TimedLabels] = field(default_factory=dict)
    held_out: set[str] = field(default_factory=set)
    """The identities of the recordings that are in validation or test, whole or in part."""
    channel: int | None = None

    @classmethod
    def read(cls, data_file: Path) -> "ExistingLabels":
        """From the tables that a data file names, as they are now."""
        data = DataFile(data_file)
        existing = cls(channel=data.options.channel)
        for split in data.split_names:
            kind = kind_of(split)
            source = data.source(split) if kind.labelling == "strong" and not kind.is_maestro else None
            if source is None or source.labels is None:
                continue
            folder = data.audio_folder(source)
            for filename, labels in read_timed(source.labels, class_names(data.options), data.options.columns).items():
                path = folder.find(filename, source.labels)
                if path and kind.role == "training":
                    existing.training[path] = labels
                elif path:
                    existing.held_out.add(recording_identity(path))
        if record := data.locate("project"):
            recordings = Project.load(record.parent).recordings
            existing.held_out.update(identity for identity, recording in recordings.items() if recording.cuts)
        return existing

    def annotated(self, path: Path) -> list[Stretch]:
        """The stretches of a recording that were gone through, for any class. They may reach past its end."""
        identity = recording_identity(path)
        if labels := self._training_by_identity.get(identity):
            return labels.annotated + [stretch[:2] for stretch in labels.annotated_for] or [WHOLE]
        return [WHOLE] if identity in self.held_out else []

    @cached_property
    def _training_by_identity(self) -> dict[str, TimedLabels]:
        return {recording_identity(path): labels for path, labels in self.training.items()}
