"""Keeping a run's pretraining when its recordings have only gained labels.

New labels move recordings between the training splits and change the derived settings, and so every fingerprint. What
was learned from the audio still holds, and no weight's shape depends on a derived setting.
"""

import logging
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from pmam_plugin.audio.identity import recording_identity
from pmam_plugin.config import Config
from pmam_plugin.config.migration import fingerprinted
from pmam_plugin.corpus.corpus import Corpus
from pmam_plugin.corpus.splits import TRAINING_SPLITS
from pmam_plugin.files import RUN_FORMAT, TRUNK, describing, file_stamp, fingerprint, read_versioned, write_json
from pmam_plugin.models.storage import WEIGHTS, load_trunk, load_weights, save_model, weights_are_intact
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.stages.initial import model_inputs, network_code
from pmam_plugin.pipeline.stages.pretrain import Pretrained
from pmam_plugin.pipeline.store.leakage import DATA_USE, data_use_record, read_data_use
from pmam_plugin.pipeline.store.stage import Stage
from pmam_plugin.pipeline.training_data import phase_inputs
from pmam_plugin.prototypes.clustering import PROTOTYPE_MODELS
from pmam_plugin.training.losses import OBJECTIVES

log = logging.getLogger(__name__)

STAGE = "pretraining-reused"


class _Record(NamedTuple):
    """Of a finished pretraining."""

    stage: str
    inputs: str
    recordings: list[str]
    heard: dict[str, object]


@dataclass(frozen=True)
class Reuse:
    """Finds an earlier pretraining in the run's folder, and records this one for later.

    Args:
        run: The run.
        initial: The stage with the trunk that pretraining would start from.
        given: The settings before any was derived.
        corpus: The corpus before any of it was left out.
    """

    run: RunContext
    initial: Stage
    given: Config
    corpus: Corpus

    def earlier_pretraining(self) -> Pretrained | None:
        """That of `start_from`, or the earlier weights in this run's network. None if there is none."""
        run = self.run
        if run.config.start_from:
            return Pretrained(self.initial, read_data_use(run.config.start_from / TRUNK))
        if not run.config.pretrain.iterations:
            return None
        inputs = self._inputs
        record = run.cluster.on_main(partial(self._suitable_record, inputs))
        if not (record or run.folder.has_done(STAGE, inputs)):
            return None
        log.info("These recordings were pretrained on before they had these labels. A new folder would pretrain again.")
        stage = run.stage(STAGE, inputs, lambda folder: run.cluster.on_main(partial(self._take_over, record, folder)))
        return Pretrained(stage, read_data_use(stage.folder / TRUNK))

    def remember(self, pretrained: Pretrained) -> None:
        """Record the stage in which pretraining ended, if this run did any."""
        if not pretrained.trunk.name.startswith("pretrain-"):
            return
        record = _Record(
            pretrained.trunk.id,
            self._inputs,
            sorted(recording_identity(one.path) for one in self.corpus.recordings_with_role("training")),
            data_use_record(pretrained.data_use),
        )
        self.run.cluster.on_main(lambda: write_json(self._record_file, {"format": RUN_FORMAT, **record._asdict()}))

    @cached_property
    def _inputs(self) -> str:
        """All that pretraining from the start would depend on."""
        run = self.run
        audio = run.audio_fingerprint(TRAINING_SPLITS)
        steps = {key: value for key, value in phase_inputs(run).items() if key != "accumulate"} | self._code
        return fingerprint(self.initial.id, run.settings["pretrain"], steps, audio, run.config.runtime.precision)

    @property
    def _code(self) -> dict[str, str]:
        settings = self.given.pretrain
        code = OBJECTIVES.plugin_code(settings.objective) | PROTOTYPE_MODELS.plugin_code(settings.prototypes.name)
        return code | network_code(self.given.model)

    @cached_property
    def _record_file(self) -> Path:
        """Named by all that the user chose about pretraining."""
        settings = fingerprinted(self.given)
        chosen = [settings.get(key) for key in ("pretrain", "mixtures", "crops", "max_clips", "max_unlabelled_hours")]
        runtime = (
            self.given.runtime.model_dump(include={"precision", "compile", "speedups"}) | {"accumulate": 1} | self._code
        )
        by_hand = sorted(key for key in self.given.by_hand if key.startswith(("model.", "mixtures.")))
        clip_seconds = self.corpus.clip_seconds if self.corpus.clip_seconds_given else None
        audio = [clip_seconds, self.corpus.channel, self.run.cluster.world]
        name = fingerprint(self.given.seed, model_inputs(self.given), chosen, runtime, by_hand, audio)
        return self.run.folder.path / "stages" / f"pretrained-{name[:10]}.json"

    def _suitable_record(self, inputs: str) -> _Record | None:
        path = self._record_file
        if not path.exists():
            return None
        with describing(path):
            content = read_versioned(path, RUN_FORMAT)
            record = _Record(*(content[name] for name in _Record._fields))
        if record.inputs == inputs:  # its own stages are done
            return None
        return record if self._only_gained_labels(record) and weights_are_intact(self._weights(record)) else None

    def _only_gained_labels(self, record: _Record) -> bool:
        """All that it used must still be training audio, and all new audio labelled and from the same folders."""
        used, kept = set(record.recordings), set()
        folders, new_folders = set(), set()
        for name in self.corpus.with_role("training"):
            split = self.corpus.splits[name]
            folder = split.source.folder.resolve()
            for recording in split.recordings:
                if names := used & {
                    recording_identity(recording.path),
                    fingerprint(recording.id, file_stamp(recording.path)),
                }:
                    kept |= names  # the second is how release 0.2.0 knew a recording
                    folders.add(folder)
                elif recording.events is None:
                    return False
                else:
                    new_folders.add(folder)
        return kept == used and new_folders <= folders

    def _take_over(self, record: _Record | None, folder: Path) -> None:
        assert record
        trunk = load_trunk(self.initial.folder / TRUNK)
        load_weights(trunk, self._weights(record))
        save_model(trunk, folder / TRUNK)
        write_json(folder / TRUNK / DATA_USE, record.heard)

    def _weights(self, record: _Record) -> Path:
        return self.run.folder.path / "stages" / record.stage / TRUNK / WEIGHTS
