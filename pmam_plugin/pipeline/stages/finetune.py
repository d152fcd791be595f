"""The stages that need labels: the classifier alone, then the whole model."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pmam_plugin.config.decoding_settings import DecodeSettings
from pmam_plugin.corpus.splits import TRAINING_SPLITS, VALIDATION_SPLITS
from pmam_plugin.data.clips import Clips
from pmam_plugin.data.relabelling import with_own_labels, without_times
from pmam_plugin.files import MODEL, TRUNK
from pmam_plugin.models.building import add_heads
from pmam_plugin.models.network import Network
from pmam_plugin.models.storage import load_model, load_trunk, load_weights, save_model
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.stages.score import Trained, deferred_validation_score, validation_inputs
from pmam_plugin.pipeline.stages.self_training import (
    has_gaps,
    labels_from_detector,
    pseudo_strong_labels,
    self_labelled_clips,
)
from pmam_plugin.pipeline.stages.tag_localisation import locate_tags, long_tagged_recordings, with_located_tags
from pmam_plugin.pipeline.stages.two_stage import pseudo_weak_labels, tagged_clips, tagging_score
from pmam_plugin.pipeline.store.stage import Facts, Stage
from pmam_plugin.pipeline.training_data import backbone_revision, phase_inputs, training_feed
from pmam_plugin.prediction import Detector, Scorer
from pmam_plugin.training.keep_best import KeepBest, Score
from pmam_plugin.training.loop import fit
from pmam_plugin.training.losses import FINETUNE_LOSSES
from pmam_plugin.training.mean_teacher import MeanTeacher, PhaseName

log = logging.getLogger(__name__)

PHASES: tuple[PhaseName, ...] = ("head", "full")
BEST = "best.safetensors"


class _Task(NamedTuple):
    """What one mean teacher is trained on, and how it is judged."""

    name: str
    clips: Clips
    validate: Callable[[RunContext, Network], Score]
    labels_from: str | None = None  # the stage that labelled the unlabelled clips
    tags_from: str | None = None  # the stage that found where long recordings' tags are


def finetune(run: RunContext, trunk: Stage) -> Trained:
    """From the stage that holds a trunk to the one that holds the selected model."""
    settings = run.config.finetune
    clips = run.clips()
    task = _Task("finetune", clips, _detection_score)
    if long_tagged_recordings(clips):
        located = locate_tags(run, _train(run, task._replace(name="locator"), trunk))
        clips = with_located_tags(clips, located)
        task = task._replace(clips=clips, tags_from=located.id)
    if settings.two_stage and "unlabeled" in clips.positions:
        tagger = _train(
            run, task._replace(name="tagger", clips=clips.relabelled(without_times), validate=tagging_score), trunk
        )
        tags = pseudo_weak_labels(run, tagger)
        task = task._replace(clips=tagged_clips(clips, tags), labels_from=tags.id)
    elif settings.two_stage:
        log.info("With no unlabelled clips to tag, two-stage training has only its second stage.")
    if (settings.self_training or settings.self_training_from) and has_gaps(run.corpus):
        return Trained(_self_train(run, task, clips, trunk), run.config.decode)
    return Trained(_train(run, task, trunk), run.config.decode)


def _self_train(run: RunContext, task: _Task, clips: Clips, trunk: Stage) -> Stage:
    """Each round's model learns from the labels of the one before. The first labeller may be a saved detector."""
    detector = run.config.finetune.self_training_from
    model = trunk if detector else _train(run, task._replace(name="labeller"), trunk)
    for number in range(1, run.config.self_training_rounds + 1):
        suffix = f"-{number}" if number > 1 else ""
        if detector and number == 1:
            labels = labels_from_detector(run, Path(detector))
        else:
            labels = pseudo_strong_labels(run, model, suffix)
        student = task._replace(
            name=task.name + suffix, clips=self_labelled_clips(clips, labels), labels_from=labels.id
        )
        model = _train(run, student, model if run.config.student_continues else trunk)
    return model


def _detection_score(run: RunContext, model: Network) -> Score:
    """At the default overlap, so that another for prediction needs no new training."""
    decoding = DecodeSettings(**run.config.decode.model_dump(exclude={"overlap"}))
    return deferred_validation_score(run, Detector([Scorer(model, decoding)]))


def _train(run: RunContext, task: _Task, start: Stage) -> Stage:
    stage = start
    for phase in PHASES:
        if getattr(run.config.finetune, phase).epochs:
            stage = _phase_stage(run, task, stage, phase)
    return stage


def _phase_stage(run: RunContext, task: _Task, previous: Stage, phase: PhaseName) -> Stage:
    not_this_phases = {"two_stage", "self_training", "self_training_from", *PHASES} - {phase}
    inputs = {
        "start": previous.id,
        "data": run.labelled_fingerprint([*TRAINING_SPLITS, *VALIDATION_SPLITS]),
        "pseudo_labels": task.labels_from,
        "settings": {key: value for key, value in run.settings["finetune"].items() if key not in not_this_phases},
        "decode": run.config.decode.model_dump(exclude={"overlap"}),
        "precision": run.config.runtime.precision,
        **FINETUNE_LOSSES.plugin_code(run.config.finetune.loss),
        **phase_inputs(run),
        **validation_inputs(run),
    }
    if task.clips.splits_tagged_recordings:  # format 1 gave each clip its recording's tags
        inputs["tags"] = {"located_by": task.tags_from}
    if task.clips.relabelling is with_own_labels:  # and took self-labelled clips for strongly labelled ones
        inputs["self_labelled"] = "keep their tags"
    work = partial(_train_phase, run, task, previous, phase)
    return run.stage(
        f"{task.name}-{phase}", inputs, work, backbone_revision(previous), inputs | {"decode": run.settings["decode"]}
    )


def _train_phase(run: RunContext, task: _Task, previous: Stage, phase: PhaseName, folder: Path) -> Facts:
    settings = run.config.finetune
    name = f"{task.name}-{phase}"
    model = _starting_model(run, previous)
    sizes = settings.batch.for_splits(task.clips.positions)
    if not (task.labels_from or getattr(settings, phase).consistency):
        sizes.pop("unlabeled", None)  # no loss would count them
    feed = training_feed(run, name, model.trunk, task.clips, sizes)
    module = MeanTeacher(model, settings, phase, feed.clips, feed.plan)
    train = partial(fit, module, run.cluster, label=name, folder=folder, logs=run.folder.logs(folder))
    if not run.corpus.validation_splits:
        train()
        run.cluster.on_main(partial(save_model, module.teacher, folder / MODEL))
        return {"epoch": module.settings.epochs, "model": "teacher"}
    has_gpu = run.cluster.device.type == "cuda"  # which need not wait for the metric
    keep_best = KeepBest(folder / BEST, settings.validate_every, partial(task.validate, run), in_background=has_gpu)
    train(callbacks=[keep_best])
    return run.cluster.on_main(partial(_save_best, module.teacher, keep_best, folder / MODEL))


def _starting_model(run: RunContext, previous: Stage) -> Network:
    if (previous.folder / MODEL).exists():
        return load_model(previous.folder / MODEL)
    return add_heads(
        load_trunk(previous.folder / TRUNK), run.corpus.classes, frame_bias=run.config.finetune.classifier_bias
    )


def _save_best(model: Network, keep_best: KeepBest, folder: Path) -> Facts:
    load_weights(model, keep_best.path)
    save_model(model, folder)
    return keep_best.best()
