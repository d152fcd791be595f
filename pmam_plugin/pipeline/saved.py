"""Runs that start from trained models: scoring one, and joining several into an ensemble."""

from collections.abc import Sequence
from pathlib import Path

from pmam_plugin.config import Config
from pmam_plugin.corpus import maestro
from pmam_plugin.corpus.reading import load_corpus
from pmam_plugin.files import content_fingerprint
from pmam_plugin.pipeline.loaded_corpus import LoadedCorpus
from pmam_plugin.pipeline.run import provenance
from pmam_plugin.pipeline.scoring import TEST_SPLITS, finish_detector, score_splits, scored_outputs
from pmam_plugin.pipeline.stages import Facts, RunFolder
from pmam_plugin.prediction.detector import Detector, model_folder
from pmam_plugin.training.processes import Cluster


def _test_splits(detector: Detector) -> tuple[str, ...]:
    return TEST_SPLITS if set(maestro.SCORED_CLASSES) <= set(detector.classes) else ("test",)


def _load(detector: Detector, config: Config, data_file: Path, splits: Sequence[str], cluster: Cluster) -> LoadedCorpus:
    corpus = cluster.on_main(lambda: load_corpus(data_file, detector.classes, splits)).limited(config.max_clips)
    return LoadedCorpus.convert(corpus, detector.members[0].model.trunk.backbone, cluster, config.embeddings)


def score_saved(model: Path, config: Config, data_file: Path, out: Path, *, evaluation: bool = False) -> Facts:
    """Score the test splits, or the unlabelled evaluation set. Of `config`, only how to run matters."""
    cluster = Cluster(config.runtime)
    detector = Detector.load(model, cluster.device)
    splits = ("eval",) if evaluation else _test_splits(detector)
    data = _load(detector, config, data_file, splits, cluster)
    folder = RunFolder(out, cluster, config.seed)
    with folder.claimed():
        inputs = {
            "model": content_fingerprint(model_folder(model)),
            "data": data.labelled_fingerprint(splits),
            "precision": config.runtime.precision,
        }
        stage = folder.stage(splits[0], inputs, lambda work: score_splits(detector, data, splits, work))
        results = stage.facts | provenance(folder, data.corpus)
        folder.publish(scored_outputs(stage), results)
    return results


def ensemble(models: Sequence[Path], config: Config, data_file: Path, out: Path) -> Facts:
    """Average the models' scores, tune the post-processing on synth_val, and score the test splits."""
    cluster = Cluster(config.runtime)
    detector = Detector([member for model in models for member in Detector.load(model, cluster.device).members])
    data = _load(detector, config, data_file, ["synth_val", *_test_splits(detector)], cluster)
    folder = RunFolder(out, cluster, config.seed)
    with folder.claimed():
        members = [content_fingerprint(model_folder(model)) for model in models]
        source = {
            "members": members,
            "data": data.labelled_fingerprint(["synth_val"]),
            "precision": config.runtime.precision,
        }
        outputs, results = finish_detector(folder, config, data, source, lambda: detector)
        results |= {"members": members, **provenance(folder, data.corpus)}
        folder.publish(outputs, results)
    return results
