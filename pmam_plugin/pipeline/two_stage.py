"""The first of two stages (Chen et al., DCASE 2024): a tagger's weak labels for the unlabelled clips."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score, precision_recall_curve

from pmam_plugin.config.decoding_settings import DecodeSettings
from pmam_plugin.corpus.tables import write_table
from pmam_plugin.data.clips import Clips
from pmam_plugin.models.network import Network
from pmam_plugin.models.storage import load_model
from pmam_plugin.pipeline.loaded_corpus import LoadedCorpus
from pmam_plugin.pipeline.scoring import MODEL, validation_splits
from pmam_plugin.pipeline.stages import Facts, RunFolder, Stage
from pmam_plugin.prediction import Scorer

WEAK_SED = DecodeSettings(temperature=1, clip_score="only")
TAGS = "tags.npy"


def _tag(model: Network, data: LoadedCorpus, split: str) -> tuple[Clips, np.ndarray, np.ndarray]:
    """A split's clips, with their clip scores and their weak labels, both `[clips,C]`."""
    clips, cluster = data.clips(model.trunk.grid, [split]), data.cluster
    scorer = Scorer(model.to(cluster.device), WEAK_SED, cluster.precision)
    own: list[np.ndarray] = []
    for batch in data.batches(clips, range(len(clips)), f"tagging {split}"):
        stored = None if batch.embeddings is None else model.trunk.align(batch.embeddings)
        scores = scorer.score_clips(batch.audio, batch.valid, stored)[:, 0] * batch.class_mask
        own.extend(np.stack([scores.cpu(), batch.weak.cpu()], 1))
    scores, labels = np.stack(cluster.in_order(own), 1)
    return clips, scores, labels > 0.5


def tagging_score(model: Network, data: LoadedCorpus) -> float:
    """Mean average precision by clip. Weak SED has no timing, so PSDS1 could not choose a tagger."""
    total = 0.0
    for split in validation_splits(data.corpus):
        _, scores, labels = _tag(model, data, split)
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


def pseudo_weak_labels(run: RunFolder, data: LoadedCorpus, tagger: Stage) -> Stage:
    def work(folder: Path) -> Facts:
        model = load_model(tagger.folder / MODEL)
        thresholds = np.full(len(model.classes), 0.5)
        if "synth_val" in validation_splits(data.corpus):
            thresholds = best_thresholds(*_tag(model, data, "synth_val")[1:])
        clips, scores, _ = _tag(model, data, "unlabeled")
        tags = scores >= thresholds

        def save() -> None:
            np.save(folder / TAGS, tags)
            frame = clips.grid.hop / clips.grid.sample_rate
            rows = [
                (clip.recording.path.name, round(clip.start * frame, 3), ",".join(np.array(model.classes)[found]))
                for clip, found in zip(clips.clips, tags, strict=True)
            ]
            write_table(folder / "model_labelled.tsv", ("filename", "clip_start", "event_labels"), rows)

        run.cluster.on_main(save)
        return {"tagged_clips": dict(zip(model.classes, tags.sum(0).tolist(), strict=True))}

    return run.stage("pseudo-weak", {"tagger": tagger.id}, work)


def read_tags(stage: Stage, positions: Sequence[int]) -> dict[int, list[int]]:
    rows = np.load(stage.folder / TAGS)
    return {position: np.flatnonzero(row).tolist() for position, row in zip(positions, rows, strict=True)}
