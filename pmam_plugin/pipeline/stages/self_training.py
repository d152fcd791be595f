"""A first model's frame scores, as strong labels wherever the corpus has none."""

from collections.abc import Iterator
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.corpus.corpus import Corpus
from pmam_plugin.corpus.splits import TRAINING_SPLITS
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clip_arrays import ShardedArrays
from pmam_plugin.data.clips import Clips
from pmam_plugin.data.relabelling import with_own_labels
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.files import MODEL, content_fingerprint
from pmam_plugin.models.network import Network
from pmam_plugin.models.storage import load_model
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.stages.initial import detector_code
from pmam_plugin.pipeline.stages.score import score_split
from pmam_plugin.pipeline.store.stage import Stage
from pmam_plugin.prediction.detector import Detector, model_folder
from pmam_plugin.training.inference import store_arrays

# On the logits. Mixup leaves a model unsure of sounds that are there, and a student should be surer than its teacher.
SHARPENING = 1.5
BIAS = 0.5
RECORDINGS_AT_A_TIME = 500  # whose scores are held in memory


def has_gaps(corpus: Corpus) -> bool:
    """Whether some training audio has no strong labels."""
    recordings = corpus.recordings_with_role("training")
    return any(recording.events is None or recording.unjudged for recording in recordings)


def pseudo_strong_labels(run: RunContext, labeller: Stage, suffix: str = "") -> Stage:
    """The stage that holds the labeller's frame scores for every training clip. Its name ends in `suffix`."""
    return run.stage(f"pseudo-strong{suffix}", {"teacher": labeller.id}, partial(_store_labels, run, labeller))


def labels_from_detector(run: RunContext, detector: Path) -> Stage:
    """The stage that holds a saved detector's raw scores for every training clip. It may be an ensemble."""
    inputs = {
        "detector": content_fingerprint(model_folder(detector)),
        "audio": run.audio_fingerprint(TRAINING_SPLITS),
        "classes": run.corpus.classes,
        "grid": astuple(run.grid),
        "precision": run.config.runtime.precision,
        **detector_code(Detector.load(detector, "cpu")),
    }
    return run.stage("pseudo-strong", inputs, partial(_store_detectors_labels, run, detector))


def self_labelled_clips(clips: Clips, labels: Stage) -> Clips:
    """The training clips, with that stage's labels in their gaps."""
    return clips.with_arrays(pseudo=ShardedArrays(labels.folder, "pseudo")).relabelled(with_own_labels)


def _store_labels(run: RunContext, labeller: Stage, folder: Path) -> None:
    model = load_model(labeller.folder / MODEL).to(run.cluster.device).eval()
    clips = run.clips()
    store_arrays(run.cluster, clips, range(len(clips)), ShardedArrays(folder, "pseudo"), partial(_frame_labels, model))


def _frame_labels(model: Network, batch: Batch) -> Tensor:
    return (model.detect_batch(batch).logits * SHARPENING + BIAS).sigmoid()


def _store_detectors_labels(run: RunContext, detector: Path, folder: Path) -> None:
    cluster = run.cluster
    labels = _scores_by_clip(run, Detector.load(detector, cluster.device))
    own = (row[None] for position, row in enumerate(labels) if position % cluster.world == cluster.rank)
    ShardedArrays(folder, "pseudo").write(own, len(run.clips()), cluster.rank, cluster.world)


def _scores_by_clip(run: RunContext, detector: Detector) -> Iterator[Tensor]:
    """`[T,C]` for each training clip, in order. They are decoded already, so they are not sharpened."""
    for name in run.present(TRAINING_SPLITS):
        split = run.corpus.splits[name]
        for first in range(0, len(split.recordings), RECORDINGS_AT_A_TIME):
            some = replace(split, recordings=split.recordings[first : first + RECORDINGS_AT_A_TIME])
            # What this run has embedded came from its own backbone, and not from the detector's.
            part = replace(run, corpus=replace(run.corpus, splits={name: some}), embedded={})
            scores = score_split(part, detector, name)
            for clip in part.clips([name]).clips:
                yield _on_grid(scores[clip.recording.id], run.corpus.classes, run.grid, clip.start)


def _on_grid(scores: Scores, classes: tuple[str, ...], grid: FrameGrid, start: int) -> Tensor:
    """The scores at the centres of a clip's frames."""
    centres = (start + np.arange(grid.frames) + 0.5) * grid.hop / grid.sample_rate
    rows = (np.searchsorted(scores.boundaries, centres, "right") - 1).clip(max=len(scores.values) - 1)
    return torch.from_numpy(scores.values[rows][:, [scores.classes.index(name) for name in classes]])
