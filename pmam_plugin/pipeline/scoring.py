"""Validating a model, tuning its post-processing, and scoring the test splits."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pmam_plugin.config import Config
from pmam_plugin.data.corpus import Corpus
from pmam_plugin.evaluation.challenge import stock_metrics
from pmam_plugin.evaluation.long_form import long_form_metrics
from pmam_plugin.evaluation.metrics import psds, score_metrics
from pmam_plugin.evaluation.postprocess import Filter, postprocess
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores, write_score_folder
from pmam_plugin.evaluation.tuning import tune_filters, tune_thresholds, untuned_filters
from pmam_plugin.inference.detector import Detector, Postprocessing
from pmam_plugin.models.macs import count_macs
from pmam_plugin.models.storage import load_model
from pmam_plugin.pipeline.audio import LoadedCorpus
from pmam_plugin.pipeline.stages import Facts, RunFolder, Stage

MODEL, SCORES = "model", "scores"
VALIDATION_SPLITS = ("synth_val", "maestro_val")
TEST_SPLITS = ("test", "maestro_test")


def validation_splits(corpus: Corpus) -> list[str]:
    return [name for name in VALIDATION_SPLITS if name in corpus.splits and corpus.splits[name].classes]


def validation_score(detector: Detector, data: LoadedCorpus) -> float:
    """PSDS1 on synth_val after the default median filter, plus mpAUC if some of MAESTRO is held out."""
    total, smoothing = 0.0, dict.fromkeys(detector.classes, Filter.checked("median"))
    for name in validation_splits(data.corpus):
        split = data.corpus.splits[name]
        scores = {clip: postprocess(raw, smoothing) for clip, raw in data.score(detector, name).items()}
        reference = Reference.of_split(split)
        total += (
            long_form_metrics(scores, reference).get("mpauc", 0) if split.is_maestro else psds(scores, reference).value
        )
    return total


def tune_detector(run: RunFolder, config: Config, data: LoadedCorpus, model: Stage) -> Stage:
    def work(folder: Path) -> Facts:
        detector = Detector(load_model(model.folder / MODEL), config.decode)
        raw = data.score(detector, "synth_val") if "synth_val" in validation_splits(data.corpus) else {}

        def tune() -> Facts:
            merits: dict[str, float] = {}
            for method in run.cluster.progress(config.postprocess, "tuning post-processing"):
                detector.postprocessing[method], merits[method] = _tune(method, config, data.corpus, raw)
            # The best method comes first, as the default; without validation data that is the last one listed.
            ranking = sorted(merits, key=merits.__getitem__)[::-1]
            detector.postprocessing = {method: detector.postprocessing[method] for method in ranking}
            detector.save(folder / MODEL)
            return {
                "validation": {method: {"psds1": merit} for method, merit in merits.items()} if raw else {},
                "parameters": sum(parameter.numel() for parameter in detector.model.parameters()),
                "macs": count_macs(detector.model),
            }

        return run.cluster.on_main(tune)

    settings = [(method, chosen.model_dump()) for method, chosen in config.postprocess.items()]
    return run.stage("detector", {"model": model.id, "postprocess": settings}, work)


def _tune(method: str, config: Config, corpus: Corpus, raw: dict[str, Scores]) -> tuple[Postprocessing, float]:
    settings = config.postprocess[method]
    filters = untuned_filters(method, settings, corpus.classes, corpus.maestro_only)
    thresholds = dict.fromkeys(corpus.classes, 0.5)
    if not raw:
        return Postprocessing(filters, thresholds), 0.0
    reference = Reference.of_split(corpus.splits["synth_val"])
    if settings.tune:
        filters |= tune_filters(method, raw, reference, set(reference.classes) - settings.fixed.keys())
    scores = {clip: postprocess(clip_scores, filters) for clip, clip_scores in raw.items()}
    return Postprocessing(filters, thresholds | tune_thresholds(scores, reference)), psds(scores, reference).value


def score_splits(
    detector: Detector, data: LoadedCorpus, splits: Sequence[str], folder: Path, model: str = "teacher"
) -> Facts:
    """Write raw and post-processed scores under `folder`, and return the metrics by split and method."""
    raw = {name: data.score(detector, name) for name in data.present(splits)}

    references = {name: Reference.of_split(data.corpus.splits[name]) for name in raw}
    folders = {name: folder / "maestro" if name == "maestro_test" else folder for name in raw}

    def measure() -> Facts:
        results: Facts = defaultdict(dict)
        for name, scores in raw.items():
            write_score_folder(folders[name] / "raw", scores)
        for method, (filters, thresholds) in detector.postprocessing.items():
            processed = {name: {clip: postprocess(s, filters) for clip, s in raw[name].items()} for name in raw}
            for name, scores in processed.items():
                write_score_folder(folders[name] / method, scores)
                if name == "maestro_test":
                    results[name][method] = long_form_metrics(scores, references[name])
                elif references[name].classes:
                    results[name][method] = score_metrics(scores, references[name], thresholds)
            if results.keys() >= set(TEST_SPLITS):
                both = processed["test"] | processed["maestro_test"]
                results["stock"][method] = stock_metrics(both, references["test"], references["maestro_test"], model)
        return dict(results)

    return data.cluster.on_main(measure)


def score_tests(run: RunFolder, data: LoadedCorpus, detector: Stage, model: str) -> Stage:
    def work(folder: Path) -> Facts:
        loaded = Detector.load(detector.folder / MODEL, run.cluster.device)
        return score_splits(loaded, data, TEST_SPLITS, folder / SCORES, model)

    return run.stage("test", {"detector": detector.id, "data": data.labelled_fingerprint(TEST_SPLITS)}, work)
