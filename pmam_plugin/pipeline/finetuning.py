"""The stages that need labels: the classifier alone, then the whole model."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from torch.utils.data import Dataset

from pmam_plugin.config import Config
from pmam_plugin.corpus.data_file import TRAINING_SPLITS
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.mixtures import WithMixtures
from pmam_plugin.data.relabelling import SelfLabelled, Tagged, Weakified
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.files import fingerprint
from pmam_plugin.models.building import add_heads
from pmam_plugin.models.network import Network
from pmam_plugin.models.storage import load_model, load_trunk, load_weights, save_model
from pmam_plugin.pipeline.loaded_corpus import LoadedCorpus
from pmam_plugin.pipeline.pretraining import TRUNK
from pmam_plugin.pipeline.scoring import MODEL, VALIDATION_SPLITS, validation_score, validation_splits
from pmam_plugin.pipeline.self_training import pseudo_strong_labels
from pmam_plugin.pipeline.stages import Facts, RunFolder, Stage
from pmam_plugin.pipeline.two_stage import pseudo_weak_labels, read_tags, tagging_score
from pmam_plugin.prediction import Detector, Scorer
from pmam_plugin.training.loop import fit
from pmam_plugin.training.mean_teacher import MeanTeacher, PhaseName
from pmam_plugin.training.selection import KeepBest

log = logging.getLogger(__name__)

PHASES: tuple[PhaseName, ...] = ("head", "full")


@dataclass(frozen=True)
class _Task:
    """What one mean teacher is trained on, and how it is judged."""

    name: str
    clips: Dataset[Batch]
    validate: Callable[[Network], float]
    labels_from: str | None = None  # the stage that labelled the unlabelled clips


@dataclass(frozen=True)
class Finetuning:
    run: RunFolder
    config: Config
    data: LoadedCorpus
    mixed: WithMixtures

    def __call__(self, trunk: Stage) -> Stage:
        """From the stage that holds a trunk to the one that holds the selected model."""
        data, clips = self.data, self.mixed.clips

        def validate(model: Network) -> float:
            return validation_score(Detector([Scorer(model, self.config.decode)]), data)

        task = _Task("finetune", clips, validate)
        if self.config.finetune.two_stage and "unlabeled" in clips.positions:
            tagger = self._train(_Task("tagger", Weakified(clips), lambda model: tagging_score(model, data)), trunk)
            tags = pseudo_weak_labels(self.run, data, tagger)
            task = _Task("finetune", Tagged(clips, read_tags(tags, clips.positions["unlabeled"])), validate, tags.id)
        elif self.config.finetune.two_stage:
            log.info("With no unlabelled clips to tag, two-stage training has only its second stage.")
        if self.config.finetune.self_training and clips.positions.keys() & {"weak", "unlabeled"}:
            labels = pseudo_strong_labels(self.run, data, clips, self._train(replace(task, name="labeller"), trunk))
            task = _Task("finetune", SelfLabelled(clips, labels.folder), validate, labels.id)
        return self._train(task, trunk)

    def _train(self, task: _Task, stage: Stage) -> Stage:
        for phase in PHASES:
            if getattr(self.config.finetune, phase).epochs:
                stage = self._phase(task, stage, phase)
        return stage

    def _phase(self, task: _Task, previous: Stage, phase: PhaseName) -> Stage:
        settings, cluster, name = self.config.finetune, self.run.cluster, f"{task.name}-{phase}"
        positions, validating = self.mixed.positions, bool(validation_splits(self.data.corpus))
        sizes = settings.batch.for_splits(positions)
        if not (task.labels_from or getattr(settings, phase).consistency):
            sizes.pop("unlabeled", None)  # no loss would count them

        def work(folder: Path) -> Facts:
            if (previous.folder / MODEL).exists():
                model = load_model(previous.folder / MODEL)
            else:
                model = add_heads(load_trunk(previous.folder / TRUNK), self.data.corpus.classes)
            pools = [(positions[split], size) for split, size in sizes.items()]
            plan = BatchPlan(pools, int(fingerprint(self.config.seed, name), 16), cluster.rank, cluster.world)
            keep_best = KeepBest(folder / "best.safetensors", settings.validate_every, task.validate)
            module = MeanTeacher(model, settings, phase, replace(self.mixed, labelled=task.clips), plan)
            fit(
                module,
                cluster,
                label=name,
                folder=folder,
                logs=self.run.logs(folder),
                callbacks=[keep_best] * validating,
            )

            def save() -> Facts:
                if validating:
                    load_weights(module.teacher, keep_best.path)
                save_model(module.teacher, folder / MODEL)
                return keep_best.best() if validating else {"epoch": module.settings.epochs, "model": "teacher"}

            return cluster.on_main(save)

        inputs = {
            "start": previous.id,
            "data": self.data.labelled_fingerprint([*TRAINING_SPLITS, *VALIDATION_SPLITS]),
            "pseudo_labels": task.labels_from,
            "mixtures": self.mixed.identity,
            "settings": settings.model_dump(exclude={"two_stage", "self_training", *PHASES} - {phase}),
            "decode": self.config.decode.model_dump(),
            "precision": self.config.runtime.precision,
            "processes": cluster.world,
        }
        return self.run.stage(name, inputs, work)
