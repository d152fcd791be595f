"""Validating a model, tuning its post-processing, and scoring the test splits."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from pmam_plugin.config import Config
from pmam_plugin.corpus.reading import Corpus
from pmam_plugin.evaluation.challenge import stock_metrics
from pmam_plugin.evaluation.long_form import long_form_metrics
from pmam_plugin.evaluation.metrics import psds, score_metrics
from pmam_plugin.evaluation.postprocess import Filter
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores, write_score_folder
from pmam_plugin.evaluation.tuning import tune_filters, tune_thresholds, untuned_filters
from pmam_plugin.models.macs import count_macs
from pmam_plugin.pipeline.loaded_corpus import LoadedCorpus
from pmam_plugin.pipeline.stages import Facts, RunFolder, Stage
from pmam_plugin.prediction import Detector
from pmam_plugin.prediction.streams import Postprocessing, filter_recordings

MODEL, SCORES, REFERENCE = "model", "scores", "reference"
VALIDATION_SPLITS = ("synth_val", "maestro_val")
TEST_SPLITS = ("test", "maestro_test")


def validation_splits(corpus: Corpus) -> list[str]:
    return [name for name in VALIDATION_SPLITS if name in corpus.splits and corpus.splits[name].classes]


def validation_score(detector: Detector, data: LoadedCorpus) -> float:
    """PSDS1 on synth_val after the default median filter, plus mpAUC if some of MAESTRO is held out."""
    total, smoothing = 0.0, dict.fromkeys(detector.classes, Filter.checked("median"))
    for name in validation_splits(data.corpus):
        split = data.corpus.splits[name]
        scores = filter_recordings(data.score(detector, name), smoothing)
        reference = Reference.of_split(split)
        total += (
            long_form_metrics(scores, reference).get("mpauc", 0) if split.is_maestro else psds(scores, reference).value
        )
    return total


def finish_detector(
    run: RunFolder,
    config: Config,
    data: LoadedCorpus,
    source: object,
    load: Callable[[], Detector],
    role: str = "teacher",
) -> tuple[dict[str, Path], Facts]:
    """Tune the detector that `source` identifies, and test it. Returns the outputs by name, and the results."""
    tuned = _tune_detector(run, config, data, source, load)
    if not data.present(TEST_SPLITS):
        return {MODEL: tuned.folder / MODEL}, dict(tuned.facts)

    def work(folder: Path) -> Facts:
        return score_splits(Detector.load(tuned.folder / MODEL, run.cluster.device), data, TEST_SPLITS, folder, role)

    tests = run.stage("test", {"detector": tuned.id, "data": data.labelled_fingerprint(TEST_SPLITS)}, work)
    return {MODEL: tuned.folder / MODEL, **scored_outputs(tests)}, tests.facts | tuned.facts


def scored_outputs(stage: Stage) -> dict[str, Path]:
    return {name: stage.folder / name for name in (SCORES, REFERENCE) if (stage.folder / name).exists()}


def _tune_detector(
    run: RunFolder, config: Config, data: LoadedCorpus, source: object, load: Callable[[], Detector]
) -> Stage:
    def work(folder: Path) -> Facts:
        detector = load()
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
                "parameters": sum(parameter.numel() for m in detector.members for parameter in m.model.parameters()),
                "macs": sum(count_macs(member.model.cpu()) for member in detector.members),
            }

        return run.cluster.on_main(tune)

    settings = [(method, chosen.model_dump()) for method, chosen in config.postprocess.items()]
    return run.stage("detector", {"model": source, "postprocess": settings}, work)


def _tune(method: str, config: Config, corpus: Corpus, raw: dict[str, Scores]) -> tuple[Postprocessing, float]:
    settings = config.postprocess[method]
    filters = untuned_filters(method, settings, corpus.classes, corpus.maestro_only)
    thresholds = dict.fromkeys(corpus.classes, 0.5)
    if not raw:
        return Postprocessing(filters, thresholds), 0.0
    reference = Reference.of_split(corpus.splits["synth_val"])
    if settings.tune:
        filters |= tune_filters(method, raw, reference, set(reference.classes) - settings.fixed.keys(), settings.grid)
    scores = filter_recordings(raw, filters)
    return Postprocessing(filters, thresholds | tune_thresholds(scores, reference)), psds(scores, reference).value


def score_splits(
    detector: Detector, data: LoadedCorpus, splits: Sequence[str], folder: Path, model: str = "teacher"
) -> Facts:
    """Write the scores and their reference under `folder`, and return the metrics by split and method."""
    raw = {name: data.score(detector, name) for name in data.present(splits)}
    references = {name: Reference.of_split(data.corpus.splits[name]) for name in raw}
    folders = {name: folder / SCORES / ("maestro" if name == "maestro_test" else "") for name in raw}

    def measure() -> Facts:
        results: Facts = defaultdict(dict)
        if "test" in references:
            references["test"].write(folder / REFERENCE)
        for name, scores in raw.items():
            write_score_folder(folders[name] / "raw", scores)
        for method, (filters, thresholds) in detector.postprocessing.items():
            processed = {name: filter_recordings(raw[name], filters) for name in raw}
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
