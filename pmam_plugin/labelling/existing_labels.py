"""What a run's corpus already says about the recordings: which stretches were gone through, and which are held out."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from pmam_plugin.audio.finding import AudioFolder
from pmam_plugin.corpus.data_file import DataFile
from pmam_plugin.corpus.splits import kind_of
from pmam_plugin.labels.class_names import ClassNames
from pmam_plugin.labels.desed import read_timed
from pmam_plugin.labels.events import Stretch, TimedLabels


@dataclass(frozen=True)
class ExistingLabels:
    """The timed labels so far. Paths are resolved."""

    training: dict[Path, TimedLabels] = field(default_factory=dict)
    held_out: set[Path] = field(default_factory=set)
    channel: int | None = None

    @classmethod
    def read(cls, data_file: Path) -> "ExistingLabels":
        """From the tables that a data file names, as they are now."""
        data = DataFile(data_file)
        options = data.options
        existing = cls(channel=options.channel)
        for split in data.split_names:
            kind = kind_of(split)
            source = data.source(split) if kind.labelling == "strong" and not kind.is_maestro else None
            if source is None or source.labels is None:
                continue
            names = ClassNames(wanted=options.only_classes, merged=options.merge_classes)
            folder = AudioFolder(source.folder)
            for filename, labels in read_timed(source.labels, names, options.columns).items():
                path = folder.find(filename, source.labels)
                if path and kind.role == "training":
                    existing.training[path.resolve()] = labels
                elif path:
                    existing.held_out.add(path.resolve())
        return existing

    def annotated(self, path: Path) -> list[Stretch]:
        """The stretches of a recording that need no more labels. They may reach past its end."""
        path = path.resolve()
        if path in self.training:
            return self.training[path].annotated or [(0.0, math.inf)]
        return [(0.0, math.inf)] if path in self.held_out else []
