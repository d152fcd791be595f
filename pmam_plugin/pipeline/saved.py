"""Scoring a model that is already trained."""

from pathlib import Path

from pmam_plugin.config import Config
from pmam_plugin.data import maestro
from pmam_plugin.data.corpus import load_corpus
from pmam_plugin.files import content_fingerprint
from pmam_plugin.inference.detector import Detector, model_folder
from pmam_plugin.pipeline.audio import LoadedCorpus
from pmam_plugin.pipeline.run import provenance
from pmam_plugin.pipeline.scoring import SCORES, TEST_SPLITS, score_splits
from pmam_plugin.pipeline.stages import Facts, RunFolder
from pmam_plugin.training.cluster import Cluster


def score_saved(model: Path, config: Config, data_file: Path, out: Path, *, evaluation: bool = False) -> Facts:
    """Score the test splits, or the unlabelled evaluation set. Of `config`, only how to run matters."""
    cluster = Cluster(config.runtime)
    detector = Detector.load(model, cluster.device)
    splits = (
        ("eval",) if evaluation else TEST_SPLITS if set(maestro.SCORED_CLASSES) <= set(detector.classes) else ("test",)
    )
    corpus = cluster.on_main(lambda: load_corpus(data_file, detector.classes, splits)).limited(config.max_clips)
    folder = RunFolder(out, cluster, config.seed)
    with folder.claimed():
        data = LoadedCorpus.convert(corpus, detector.model.trunk.backbone, cluster, config.embeddings)
        inputs = {
            "model": content_fingerprint(model_folder(model)),
            "data": data.labelled_fingerprint(splits),
            "precision": config.runtime.precision,
        }
        stage = folder.stage(splits[0], inputs, lambda work: score_splits(detector, data, splits, work / SCORES))
        results = stage.facts | provenance(folder, corpus)
        folder.publish({SCORES: stage.folder / SCORES}, results)
    return results
