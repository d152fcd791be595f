"""The stage that writes a run's report."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from pmam_plugin.corpus.data_file import TRAINING_SPLITS
from pmam_plugin.corpus.labels import Event
from pmam_plugin.data.clips import Clips
from pmam_plugin.evaluation.reference import hard_events
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.pipeline.loaded_corpus import LoadedCorpus
from pmam_plugin.pipeline.pretraining import (
    PROTOTYPES,
    Pretraining,
    Round,
    clustered_frames,
    load_pmam_trunk,
    pseudo_labels,
)
from pmam_plugin.pipeline.stages import Facts, Stage
from pmam_plugin.prediction import Detector
from pmam_plugin.prediction.windows import Window
from pmam_plugin.prototypes.clustering import Prototypes
from pmam_plugin.prototypes.diagnosis import point_biserial
from pmam_plugin.report import figures
from pmam_plugin.report.excerpts import find_excerpts
from pmam_plugin.report.pages import embedded, write_page

REPORT = "report.html"
SHOWN_SPLITS = ("synth_val", "strong", "synth", "maestro", "weak", "unlabeled")  # the first that is there
CORRELATED_CLIPS, EXAMPLES = 200, 4
SCORE_COLUMNS = ("psds1", "psds2", "collar_f1", "intersection_f1", "segment_f1")


def report(pretraining: Pretraining, model: Path | None, results: Facts) -> Stage:
    """Its facts hold, for each round, the mean of each class's best correlation with a prototype."""
    data, run = pretraining.data, pretraining.run
    split = data.present(SHOWN_SPLITS)[0]
    clips = data.clips(pretraining.clips.grid, [split])
    labelled = data.corpus.splits[split].source.labelling == "strong"
    positions = np.unique(
        np.linspace(0, len(clips) - 1, CORRELATED_CLIPS if labelled else EXAMPLES).astype(int)
    ).tolist()

    def work(folder: Path) -> Facts:
        labels = [_pseudo_labels(pretraining, one, clips, positions) for one in pretraining.rounds]

        def write() -> Facts:
            truth = _truth(clips, positions) if labelled and labels else None
            rounds = [
                _round(pretraining, one, pseudo, truth) for one, pseudo in zip(pretraining.rounds, labels, strict=True)
            ]
            detector = Detector.load(model, run.cluster.device, run.cluster.precision) if model else None
            examples = [
                _example(data, clips, positions[row], labels[-1][row] if labels else None, detector)
                for row in range(0, len(positions), max(len(positions) // EXAMPLES, 1))[:EXAMPLES]
            ]
            scores = [("", *SCORE_COLUMNS)] + [
                (method, *(f"{metrics[name]:.3f}" for name in SCORE_COLUMNS))
                for method, metrics in results.get("test", {}).items()
            ]
            write_page(
                folder / REPORT,
                "run.html",
                scores=scores,
                rounds=rounds,
                examples=examples,
                split=split,
                clips=len(positions),
            )
            return {"class_correlation": [one["best"] for one in rounds]}

        return run.cluster.on_main(write)

    inputs = {
        "stages": [stage.id for stage in run.finished],
        "data": data.labelled_fingerprint([split, *TRAINING_SPLITS]),
    }
    return run.stage("report", inputs, work)


@torch.no_grad()
def _pseudo_labels(pretraining: Pretraining, one: Round, clips: Clips, positions: Sequence[int]) -> list[np.ndarray]:
    """`[frames,K]` for each clip, without its padding."""
    cluster = pretraining.cluster
    trunk = load_pmam_trunk(one.trunk).to(cluster.device).eval()
    prototypes = Prototypes.load(one.prototypes.folder / PROTOTYPES, pretraining.config.pretrain.prototypes).to(
        cluster.device
    )
    own: list[np.ndarray] = []
    for batch in pretraining.data.batches(clips, positions, "report"):
        labels = pseudo_labels(prototypes, clustered_frames(trunk, one.number, batch, cluster.precision), batch.valid)
        own += [row[valid].cpu().numpy() for row, valid in zip(labels, batch.valid, strict=True)]
    return cluster.in_order(own)


def _truth(clips: Clips, positions: Sequence[int]) -> np.ndarray:
    return np.concatenate([batch.strong[batch.valid].numpy() > 0.5 for batch in (clips[[at]] for at in positions)])


def _round(pretraining: Pretraining, one: Round, pseudo: list[np.ndarray], truth: np.ndarray | None) -> Facts:
    facts = one.prototypes.facts
    prototypes = [
        {"excerpts": found, "follows": ""} for found in find_excerpts(pretraining.clips, one.prototypes.folder)
    ]
    content = {
        "number": one.number,
        "alive": facts["alive"],
        "usage": embedded(figures.usage(facts["usage"])),
        "prototypes": prototypes,
    }
    if truth is None or not truth.any():
        return content | {"correlations": None, "best": None}
    occurring = np.flatnonzero(truth.any(0))
    rows = [*(pretraining.data.corpus.classes[column] for column in occurring), "None"]
    matrix = point_biserial(np.concatenate(pseudo), truth[:, occurring])
    for prototype, column in zip(prototypes, matrix.T, strict=True):
        prototype["follows"] = f"{rows[column.argmax()]} ({column.max():.2f})"
    return content | {
        "correlations": embedded(figures.correlations(matrix, rows)),
        "best": float(matrix[:-1].max(1).mean()),
    }


def _example(
    data: LoadedCorpus, clips: Clips, position: int, pseudo: np.ndarray | None, detector: Detector | None
) -> str:
    (_, recording, first), grid = clips.clips[position], clips.grid
    audio = data.audio[recording.path].read(first * grid.hop, first * grid.hop + grid.samples)
    start, seconds = first * grid.hop / grid.sample_rate, len(audio) / grid.sample_rate
    events: dict[str, list[Event]] = {}
    if recording.events is not None:
        shifted = (e._replace(onset=e.onset - start, offset=e.offset - start) for e in hard_events(recording.events))
        events["Truth"] = [event for event in shifted if event.offset > 0 and event.onset < seconds]
    if detector:
        stored = data.stored.read(recording.path) if data.stored else None
        (values,) = detector.members[0].score_windows([Window(0, audio, stored)])
        raw = Scores(grid.boundaries(len(audio)), values, detector.classes)
        events["Detected"] = detector.postprocess(raw).events(detector.chosen().thresholds)
    title = recording.path.name + (f", from {start:.1f} s" if first else "")
    decibels = figures.overview_spectrogram([audio], len(audio))
    return embedded(figures.timeline(title, decibels, grid.sample_rate, seconds, events, pseudo))
