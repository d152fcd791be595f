"""Runs that start from trained models: scoring one, and joining several into an ensemble."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from pmam_plugin.config import Config
from pmam_plugin.config.loading import with_defaults
from pmam_plugin.config.migration import CONFIG_FORMAT, migrated
from pmam_plugin.corpus import maestro
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.corpus.splits import TEST_SPLITS
from pmam_plugin.evaluation.tuning import check_postprocessing
from pmam_plugin.files import MODEL, RESULTS, content_fingerprint, describing, read_versioned
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.stages.initial import detector_code
from pmam_plugin.pipeline.stages.score import REVISION, TUNING, score_splits, scored, tune_and_test
from pmam_plugin.pipeline.store.leakage import DATA_USE, data_use, data_use_record, read_data_use, without_leaks
from pmam_plugin.pipeline.store.publish import Outcome, publish
from pmam_plugin.pipeline.store.stage import Facts, RunFolder, read_record
from pmam_plugin.prediction.detector import Detector, model_folder
from pmam_plugin.training.cluster.processes import Cluster

log = logging.getLogger(__name__)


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
    with Cluster(config.runtime).working() as cluster:
        folder = RunFolder(Path(out), cluster, config.seed)
        detector = Detector.load(model, cluster.device)
        run = _open(config, folder, Path(data_file), detector, ["eval"] if evaluation else _test_splits(detector))
        run, overlap = without_leaks(run, [] if evaluation else read_data_use(model_folder(Path(model))))
        splits = list(run.corpus.splits)
        inputs = {
            "model": content_fingerprint(model_folder(Path(model))),
            "data": run.labelled_fingerprint(splits),
            "precision": config.runtime.precision,
            **detector_code(detector),
        }
        with folder.claimed():
            stage = run.stage(
                "eval" if evaluation else "test", inputs, partial(score_splits, run, detector, splits), REVISION
            )
            return publish(run, scored(stage) | Outcome(results={"heard": overlap}))


def ensemble(models: Sequence[str | Path], config: Config, data_file: str | Path, out: str | Path) -> Facts:
    """Combine the models' scores, tune the post-processing on synth_val, and score the test splits.

    Args:
        models: Runs or models' folders, with the same classes.
        config: Only `postprocess`, `selection`, `runtime`, `embeddings` and `max_clips` matter. The first model's
            own selection and candidate filters are taken, unless they were given by hand.
        data_file: A YAML file with the baseline's `data:` block.
        out: A run's folder, whose model is the ensemble.
    """
    folders = [model_folder(Path(model)) for model in models]
    with Cluster(config.runtime).working() as cluster:
        loaded = [Detector.load(path, cluster.device) for path in folders]
        bands = {name: band for one in reversed(loaded) for name, band in one.bands.items()}
        detector = Detector([member for one in loaded for member in one.members], bands=bands)
        config = with_defaults(config, _tuning_of(folders[0], config), folders[0])
        check_postprocessing(config.postprocess, detector.classes)
        folder = RunFolder(Path(out), cluster, config.seed)
        uses = [use for path in folders for use in read_data_use(path)]
        run = _open(config, folder, Path(data_file), detector, ["synth_val", *_test_splits(detector)])
        run, overlap = without_leaks(run, uses)
        members = [content_fingerprint(path) for path in folders]
        source = {
            "members": members,
            "data": run.labelled_fingerprint(["synth_val"]),
            "precision": config.runtime.precision,
            **detector_code(detector),
        }
        with folder.claimed():
            record = data_use_record([*uses, data_use(run, "validated", ["synth_val"])])
            records = Outcome({}, {"members": members, "heard": overlap}, {f"{MODEL}/{DATA_USE}": record})
            return publish(run, tune_and_test(run, source, lambda: detector) | records)


def _tuning_of(model: Path, config: Config) -> Facts:
    """By setting, how a member was selected and which filters it tried. An earlier release's run says it instead."""
    stored = read_record(model.parent / RESULTS) or {}
    with describing(model / TUNING):
        settings = read_versioned(model / TUNING, CONFIG_FORMAT) if (model / TUNING).exists() else stored.get("config")
        if not settings:
            log.warning("%s does not say how it was tuned, so the ensemble is tuned by the defaults.", model)
            return {}
        values = {f"selection.{key}": value for key, value in migrated(settings, model)["selection"].items()}
        for method, chosen in settings["postprocess"].items():
            if method in config.postprocess and not config.postprocess[method].grid:
                values[f"postprocess.{method}.candidates"] = chosen.get("candidates", {})
    return values


def _test_splits(detector: Detector) -> Sequence[str]:
    return TEST_SPLITS if set(maestro.SCORED_CLASSES) <= set(detector.classes) else ["test"]


def _open(config: Config, folder: RunFolder, data_file: Path, detector: Detector, splits: Sequence[str]) -> RunContext:
    corpus = folder.cluster.on_main(partial(load_corpus, data_file, detector.classes, splits))
    return RunContext.open(config, folder, corpus.limited(config.max_clips), detector.members[0].model.trunk)
