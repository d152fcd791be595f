from dataclasses import replace

import pytest
from conftest import quick_config

from pmam_plugin import Detector
from pmam_plugin.config.decoding_settings import DecodeSettings
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.evaluation.metrics.summary import event_map, psds
from pmam_plugin.evaluation.postprocess import Filter, postprocess
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.selection import Criterion
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.stages.score import deferred_validation_score, score_split, tune_and_test, validation_inputs
from pmam_plugin.pipeline.store.stage import RunFolder
from pmam_plugin.training.cluster.processes import Cluster


@pytest.fixture
def run(data_file, detector, tmp_path):
    config = quick_config()
    folder = RunFolder(tmp_path, Cluster(config.runtime), config.seed)
    return RunContext.open(config, folder, load_corpus(data_file), detector.members[0].model.trunk)


def test_validation_smooths_each_class_with_its_first_candidate(run, detector):
    settings = "postprocess.median={grid: {length: [0, 0.3]}, candidates: {Siren: [{length: 1.5}, {length: 0}]}}"
    filters = {name: Filter("median", {"length": 1.5 if name == "Siren" else 0}) for name in detector.classes}
    scores = postprocess(score_split(run, detector, "synth_val"), filters)
    reference = Reference.of_split(run.corpus.splits["synth_val"])
    own_psds1 = psds(scores, reference).by_class
    expected = (event_map(scores, reference) + sum(own_psds1.values()) / len(own_psds1)) / 2
    score = deferred_validation_score(replace(run, config=quick_config(settings)), detector)()
    assert score == pytest.approx(expected)
    assert 0 < score != deferred_validation_score(run, detector)()


def test_only_the_published_selection_adds_nothing_to_a_stages_inputs(run):
    published = quick_config("selection.score=psds1", "postprocess.median.fixed={Beep: {length: 1}}")
    assert validation_inputs(replace(run, config=published)) == {}
    assert validation_inputs(run)["selection"] == "map_and_psds1"


@pytest.mark.parametrize(("lead", "kept"), [(-2, "only"), (2, "ignore")])
def test_a_clip_score_is_kept_only_if_it_validates_clearly_better(run, detector, monkeypatch, lead, kept):
    choose = Criterion.choose
    monkeypatch.setattr(Criterion, "choose", lambda self, scores: choose(self, [scores[0] + lead, *scores[1:]]))
    weak_sed = Detector([replace(detector.members[0], decode=DecodeSettings(clip_score="only"))])
    run = replace(run, config=quick_config("selection.try_without_clip_score=true"))
    with run.folder.claimed():
        finished = tune_and_test(run, "weak SED", lambda: weak_sed)
    assert Detector.load(finished.outputs["model"]).members[0].decode.clip_score == kept
    assert finished.results["clip_score"] == kept


def test_the_first_choice_stays_unless_another_leads_clearly():
    assert Criterion().choose([0.990, 0.995]) == 0
    assert Criterion().choose([0.5, 0.6, 0.52]) == 1
    assert Criterion(psds1_alone=True).choose([0.990, 0.995]) == 1
