"""Runs that start from trained models: scoring one, and joining several into an ensemble."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pmam_plugin.config import Config
from pmam_plugin.corpus import maestro
from pmam_plugin.corpus.reading import load_corpus
from pmam_plugin.corpus.roles import TEST_SPLITS
from pmam_plugin.files import content_fingerprint
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.provenance import provenance
from pmam_plugin.pipeline.publishing import publish
from pmam_plugin.pipeline.scoring import finish_detector, score_splits, scored_outputs
from pmam_plugin.pipeline.stages import Facts, RunFolder
from pmam_plugin.prediction.detector import Detector, model_folder
from pmam_plugin.training.processes import Cluster


def score_saved(
    model: str | Path, config: Config, data_file: str | Path, out: str | Path, *, evaluation: bool = False
) -> Facts:
    """Score a trained model on the test splits.

    Args:
        model: A run or a model's folder.
        config: Only `runtime`, `embeddings` and `max_clips` matter.
        data_file: A YAML file with the baseline's `data:` block.
        out: Gets the scores and results.json.
        evaluation: Write scores for the unlabelled evaluation set instead.
    """
    folder = RunFolder(Path(out), Cluster(config.runtime), config.seed)
    detector = Detector.load(model, folder.cluster.device)
    name = "eval" if evaluation else "test"
    run = _open(config, folder, Path(data_file), detector, ["eval"] if evaluation else _test_splits(detector))
    splits = list(run.corpus.splits)
    inputs = {
        "model": content_fingerprint(model_folder(Path(model))),
        "data": run.labelled_fingerprint(splits),
        "precision": config.runtime.precision,
    }
    with folder.claimed():
        stage = run.stage(name, inputs, partial(score_splits, run, detector, splits))
        results = stage.facts | provenance(run)
        publish(folder, scored_outputs(stage), results, {})
    return results


def ensemble(models: Sequence[str | Path], config: Config, data_file: str | Path, out: str | Path) -> Facts:
    """Average the models' scores, tune the post-processing on synth_val, and score the test splits.

    Args:
        models: Runs or models' folders, with the same classes.
        config: Only `postprocess`, `runtime`, `embeddings` and `max_clips` matter.
        data_file: A YAML file with the baseline's `data:` block.
        out: A run's folder, whose model is the ensemble.
    """
    folder = RunFolder(Path(out), Cluster(config.runtime), config.seed)
    detector = Detector([member for model in models for member in Detector.load(model, folder.cluster.device).members])
    run = _open(config, folder, Path(data_file), detector, ["synth_val", *_test_splits(detector)])
    members = [content_fingerprint(model_folder(Path(model))) for model in models]
    source = {
        "members": members,
        "data": run.labelled_fingerprint(["synth_val"]),
        "precision": config.runtime.precision,
    }
    with folder.claimed():
        outputs, results = finish_detector(run, source, lambda: detector)
        results |= {"members": members, **provenance(run)}
        publish(folder, outputs, results, {})
    return results


def _test_splits(detector: Detector) -> Sequence[str]:
    return TEST_SPLITS if set(maestro.SCORED_CLASSES) <= set(detector.classes) else ["test"]


def _open(config: Config, folder: RunFolder, data_file: Path, detector: Detector, splits: Sequence[str]) -> RunContext:
    corpus = folder.cluster.on_main(partial(load_corpus, data_file, detector.classes, splits))
    return RunContext.open(config, folder, corpus.limited(config.max_clips), detector.members[0].model.trunk)
