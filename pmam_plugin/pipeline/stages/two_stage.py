"""The first of two stages (Chen et al., DCASE 2024): a tagger's weak labels for the unlabelled clips."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics import average_precision_score, precision_recall_curve

from pmam_plugin.config.decoding_settings import DecodeSettings
from pmam_plugin.data.clips import Clips
from pmam_plugin.data.relabelling import with_tags
from pmam_plugin.files import MODEL
from pmam_plugin.labels.tables import write_table
from pmam_plugin.models.network import Network
from pmam_plugin.models.storage import load_model
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.store.stage import Facts, Stage
from pmam_plugin.prediction import Scorer
from pmam_plugin.training.inference import own_batches

WEAK_SED = DecodeSettings(temperature=1, clip_score="only")
TAGS = "tags.npy"


class Tagging(NamedTuple):
    """Both are `[clips,C]`."""

    scores: np.ndarray
    labels: np.ndarray


def tagging_score(run: RunContext, model: Network) -> float:
    """Mean average precision by clip. Weak SED has no timing, so PSDS1 could not choose a tagger."""
    total = 0.0
    for split in run.corpus.validation_splits:
        scores, labels = _tag_split(run, model, split)
        precisions = [average_precision_score(labels[:, c], scores[:, c]) for c in np.flatnonzero(labels.any(0))]
        total += float(np.mean(precisions or 0))
    return total


def best_thresholds(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each class, the threshold with the best F1 by clip; 0.5 for one that never occurs."""
    thresholds = np.full(scores.shape[1], 0.5)
    for column in np.flatnonzero(labels.any(0)):
        precision, recall, candidates = precision_recall_curve(labels[:, column], scores[:, column])
        thresholds[column] = candidates[np.argmax((precision * recall / (precision + recall + 1e-12))[:-1])]
    return thresholds


def pseudo_weak_labels(run: RunContext, tagger: Stage) -> Stage:
    """The stage that holds the tagger's labels for the unlabelled clips."""
    return run.stage("pseudo-weak", {"tagger": tagger.id}, partial(_tag_unlabelled, run, tagger))


def tagged_clips(clips: Clips, tags: Stage) -> Clips:
    """The training clips, with that stage's tags on the unlabelled ones."""
    rows = zip(clips.positions["unlabeled"], np.load(tags.folder / TAGS), strict=True)
    return clips.relabelled(partial(with_tags, {position: np.flatnonzero(row).tolist() for position, row in rows}))


def _tag_unlabelled(run: RunContext, tagger: Stage, folder: Path) -> Facts:
    model = load_model(tagger.folder / MODEL)
    thresholds = np.full(len(model.classes), 0.5)
    if "synth_val" in run.corpus.validation_splits:
        thresholds = best_thresholds(*_tag_split(run, model, "synth_val"))
    clips = run.clips()
    tags = tag_clips(run, model, clips, clips.positions["unlabeled"], only_judged=False).scores >= thresholds
    run.cluster.on_main(partial(_save_tags, clips, tags, folder))
    return {"tagged_clips": dict(zip(model.classes, tags.sum(0).tolist(), strict=True))}


def _save_tags(clips: Clips, tags: np.ndarray, folder: Path) -> None:
    np.save(folder / TAGS, tags)
    classes = np.array(clips.corpus.classes)
    rows = []
    for position, found in zip(clips.positions["unlabeled"], tags, strict=True):
        clip = clips.clips[position]
        start = clips.seconds_in_file(clip.recording, clip.start)
        rows.append((clip.recording.path.name, round(start, 3), ",".join(classes[found])))
    write_table(folder / "model_labelled.tsv", ("filename", "clip_start", "event_labels"), rows)


def _tag_split(run: RunContext, model: Network, split: str) -> Tagging:
    clips = run.clips([split])
    return tag_clips(run, model, clips, range(len(clips)), only_judged=True)


def tag_clips(run: RunContext, model: Network, clips: Clips, positions: Sequence[int], *, only_judged: bool) -> Tagging:
    """Those clips' scores and weak labels. With `only_judged`, a class that was not judged in a clip scores 0."""
    cluster = run.cluster
    scorer = Scorer(cluster.place(model), WEAK_SED, cluster.precision)
    own: list[Tagging] = []
    for batch in own_batches(run.cluster, clips, positions, "tagging"):
        stored = None if batch.embeddings is None else model.trunk.align(batch.embeddings)
        counted = batch.weak_is_known if only_judged else batch.class_mask
        scores = scorer.score_clips(batch.audio, batch.valid, stored)[:, 0] * counted
        own.extend(map(Tagging, scores.cpu().numpy(), batch.weak.cpu().numpy() > 0.5))
    rows = cluster.in_order(own)
    return Tagging(np.stack([row.scores for row in rows]), np.stack([row.labels for row in rows]))
