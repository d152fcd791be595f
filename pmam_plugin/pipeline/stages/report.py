"""The stage that writes a run's report."""

import datetime
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pmam_plugin.corpus.splits import TRAINING_SPLITS, kind_of
from pmam_plugin.data.clip_arrays import ShardedArrays
from pmam_plugin.data.clips import Clips
from pmam_plugin.evaluation.reference import hard_events
from pmam_plugin.labels.events import Event
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.stages.pretrain import PROTOTYPES, Round, load_pmam_trunk
from pmam_plugin.pipeline.store.stage import Facts, Stage
from pmam_plugin.prediction import Detector
from pmam_plugin.prototypes.clustering import Prototypes
from pmam_plugin.prototypes.diagnosis import point_biserial
from pmam_plugin.report import figures, result_rows
from pmam_plugin.report.excerpts import ShownMistake, find_excerpts, show_mistake
from pmam_plugin.report.listening import playback_note
from pmam_plugin.report.pages import embedded, write_page
from pmam_plugin.training.inference import own_batches
from pmam_plugin.training.pseudo_labels import PseudoLabeller
from pmam_plugin.version import __version__

REPORT = "report.html"
SHOWN_SPLITS = ("synth_val", "strong", "synth", "maestro", "weak", "unlabeled")  # the first that is there
CORRELATED_CLIPS, EXAMPLES = 200, 4


class _Sample(NamedTuple):
    """The clips that prototypes are compared with labels on, and that the examples come from."""

    split: str
    clips: Clips
    positions: list[int]


class _Labelled(NamedTuple):
    """A round, with its pseudo labels `[frames,K]` for each clip of the sample."""

    round: Round
    pseudo: list[np.ndarray]


def report(run: RunContext, rounds: Sequence[Round], model: Path | None, results: Facts) -> Stage:
    """Its facts hold, for each round, the mean of each class's best correlation with a prototype."""
    split = run.present(SHOWN_SPLITS)[0]
    inputs = {
        "stages": [stage.id for stage in run.folder.finished],
        "data": run.labelled_fingerprint([split, *TRAINING_SPLITS]),
    }
    return run.stage("report", inputs, partial(_work, run, rounds, split, model, results), revision=2)


def _work(
    run: RunContext, rounds: Sequence[Round], split: str, model: Path | None, results: Facts, folder: Path
) -> Facts:
    clips = run.clips([split])
    count = CORRELATED_CLIPS if kind_of(split).labelling == "strong" else EXAMPLES
    sample = _Sample(split, clips, np.unique(np.linspace(0, len(clips) - 1, count).astype(int)).tolist())
    labelled = [_Labelled(one, _pseudo_labels(run, one, sample)) for one in rounds]
    return run.cluster.on_main(partial(_write, run, sample, labelled, model, results, folder / REPORT))


def _write(
    run: RunContext, sample: _Sample, labelled: Sequence[_Labelled], model: Path | None, results: Facts, page: Path
) -> Facts:
    rounds = [_round(run, sample, one) for one in labelled]
    detector = Detector.load(model, run.cluster.device, run.cluster.precision) if model else None
    examples = [
        _example(sample.clips, sample.positions[row], labelled[-1].pseudo[row] if labelled else None, detector)
        for row in range(0, len(sample.positions), max(len(sample.positions) // EXAMPLES, 1))[:EXAMPLES]
    ]
    assessment = results.get("assessment")
    write_page(
        page,
        "run.html",
        name=run.folder.path.resolve().name,
        date=datetime.date.today(),
        version=__version__,
        data=_data_name(run),
        splits=[f"{len(split.recordings)} {name} recordings" for name, split in run.corpus.splits.items()],
        remarks=result_rows.remarks(results),
        scores=result_rows.metrics_table(result_rows.metrics_by_test(results)),
        assessment=assessment,
        by_class=assessment and result_rows.class_table(assessment),
        confusions=assessment and result_rows.confusion_table(assessment),
        mistakes=assessment and _mistakes(run, assessment),
        playback_note=playback_note(run.grid.sample_rate),
        rounds=rounds,
        examples=examples,
        split=sample.split,
        clips=len(sample.positions),
    )
    return {"class_correlation": [one["best"] for one in rounds]}


def _data_name(run: RunContext) -> str:
    """The end of the path that the audio shares. A report is passed on, so it leaves out the rest."""
    folders = [split.source.folder.absolute().parts[1:] for split in run.corpus.splits.values()]
    shared = takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))
    return "/".join([names[0] for names in shared][-2:]) or "several folders"


def _mistakes(run: RunContext, assessment: Facts) -> list[ShownMistake]:
    recordings = {recording.id: recording for recording in run.corpus.splits[assessment["split"]].recordings}
    shown = []
    for mistake in assessment["mistakes"]:
        recording = recordings[mistake["clip"]]
        shown.append(show_mistake(mistake, recording, run.audio[recording.path], run.grid.sample_rate))
    return shown


@torch.no_grad()
def _pseudo_labels(run: RunContext, one: Round, sample: _Sample) -> list[np.ndarray]:
    """`[frames,K]` for each clip, without its padding."""
    cluster = run.cluster
    labeller = PseudoLabeller(load_pmam_trunk(one.trunk), run.config.pretrain, one.number, cluster)
    prototypes = Prototypes.load(one.prototypes.folder / PROTOTYPES, run.config.pretrain.prototypes).to(cluster.device)
    own: list[np.ndarray] = []
    for batch in own_batches(cluster, sample.clips, sample.positions, "report"):
        labels = labeller.label(prototypes, batch)
        own += [row[valid].cpu().numpy() for row, valid in zip(labels, batch.valid, strict=True)]
    return cluster.in_order(own)


def _round(run: RunContext, sample: _Sample, labelled: _Labelled) -> Facts:
    stage = labelled.round.prototypes
    excerpts = find_excerpts(run.clips(), ShardedArrays(stage.folder, "pseudo"))
    prototypes = [{"excerpts": found, "follows": ""} for found in excerpts]
    content = {
        "number": labelled.round.number,
        "alive": stage.facts["alive"],
        "usage": embedded(figures.usage(stage.facts["usage"])),
        "prototypes": prototypes,
    }
    truth, judged = _truth(sample)
    occurring = np.flatnonzero(truth[judged].any(0))
    if not len(occurring):
        return content | {"correlations": None, "best": None}
    rows = [*(run.corpus.classes[column] for column in occurring), "None"]
    matrix = point_biserial(np.concatenate(labelled.pseudo)[judged], truth[judged][:, occurring])
    for prototype, column in zip(prototypes, matrix.T, strict=True):
        prototype["follows"] = f"{rows[column.argmax()]} ({column.max():.2f})"
    return content | {
        "correlations": embedded(figures.correlations(matrix, rows)),
        "best": float(matrix[:-1].max(1).mean()),
    }


def _truth(sample: _Sample) -> tuple[np.ndarray, np.ndarray]:
    """The sample's labels `[frames,C]` without padding, and which of those frames were judged."""
    truth, judged = [], []
    for position in sample.positions:
        batch = sample.clips[[position]]
        known = batch.valid if batch.judged is None else (batch.judged > 0).all(2)
        truth.append(batch.strong[batch.valid].numpy() > 0.5)
        judged.append(known[batch.valid].numpy())
    return np.concatenate(truth), np.concatenate(judged)


def _example(clips: Clips, position: int, pseudo: np.ndarray | None, detector: Detector | None) -> str:
    clip, grid = clips.clips[position], clips.grid
    first_sample = clip.start * grid.hop
    audio = clips.audio[clip.recording.path].read(first_sample, first_sample + grid.samples)
    start = first_sample / grid.sample_rate
    seconds = len(audio) / grid.sample_rate
    events: dict[str, list[Event]] = {}
    if clip.recording.events is not None:
        shifted = (
            event._replace(onset=event.onset - start, offset=event.offset - start)
            for event in hard_events(clip.recording.events)
        )
        events["Truth"] = [event for event in shifted if event.offset > 0 and event.onset < seconds]
    if detector:
        stored = clips[[position]].embeddings
        (raw,) = detector.members[0].score_streams([[audio]], None if stored is None else iter(stored.numpy()))
        events["Detected"] = detector.postprocess(raw).events(detector.chosen().thresholds)
    title = clip.recording.path.name + (
        f", from {clips.seconds_in_file(clip.recording, clip.start):.1f} s" if clip.start else ""
    )
    decibels = figures.overview_spectrogram([audio], len(audio))
    return embedded(figures.timeline(title, decibels, grid.sample_rate, seconds, events, pseudo))
