from dataclasses import replace

import pytest
from conftest import quick_config

from pmam_plugin.corpus.reading import load_corpus
from pmam_plugin.evaluation.metrics import event_map, psds
from pmam_plugin.evaluation.postprocess import Filter, postprocess
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.pipeline.run_context import RunContext
from pmam_plugin.pipeline.scoring import deferred_validation_score, score_split, validation_inputs
from pmam_plugin.pipeline.stages import RunFolder
from pmam_plugin.training.processes import Cluster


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
