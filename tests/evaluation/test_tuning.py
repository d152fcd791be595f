import pytest
from made_up_systems import CLASSES, one_clip, random_system

from pmam_plugin.config.decoding_settings import PostprocessorSettings, SelectionSettings
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.metrics.summary import event_map, psds, score_metrics
from pmam_plugin.evaluation.postprocess import Filter, postprocess
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.evaluation.selection import DESED_CLASSES, Criterion
from pmam_plugin.evaluation.tuning import (
    candidate_filters,
    candidates_by_class,
    check_postprocessing,
    tune_filters,
    tune_thresholds,
    untuned_filters,
)
from pmam_plugin.labels.events import Event


@pytest.mark.parametrize("method", ["median", "sebb"])
def test_tuning_beats_the_default_on_its_own_data(method):
    scores, reference = random_system(1)
    results = [
        psds(postprocess(scores, filters), reference).by_class
        for filters in (
            dict.fromkeys(CLASSES, Filter.checked(method)),
            tune_filters(
                dict.fromkeys(CLASSES, candidate_filters(method)), scores, reference, Criterion(psds1_alone=True)
            ),
        )
    ]
    gains = [results[1][name] - results[0][name] for name in CLASSES]
    assert min(gains) >= 0 < max(gains)


def test_tuned_thresholds_find_scores_that_never_reach_a_half():
    scores, reference = random_system(2, noise=0.02)
    faint = {clip: Scores(s.boundaries, s.values / 10, CLASSES) for clip, s in scores.items()}
    metrics = score_metrics(faint, reference, tune_thresholds(faint, reference))
    assert metrics["collar_f1"] == 0
    assert metrics["collar_f1_tuned"] > 0.6


def test_a_grid_replaces_the_usual_candidates_and_the_default():
    grid = {"step_filter_length": [0.7, 0.2], "merge_rel": [4.0]}
    expected = [Filter("sebb", {"step_filter_length": length, "merge_rel": 4.0}) for length in (0.7, 0.2)]
    assert candidate_filters("sebb", grid) == expected
    assert untuned_filters("sebb", PostprocessorSettings(grid=grid), ["a"]) == {"a": expected[0]}
    with pytest.raises(InputError, match="Did you mean 'length'"):
        candidate_filters("median", {"lenght": [1.0]})


def test_a_class_takes_what_is_fixed_then_its_own_candidates_then_the_grid():
    own = [{"length": 0}, {"length": 0.02}]
    settings = PostprocessorSettings(
        grid={"length": [1, 2]}, candidates={"a": own, "b": own}, fixed={"a": {"length": 3}}
    )
    found = candidates_by_class("median", settings, CLASSES)
    assert [[one.length for one in found[name]] for name in CLASSES] == [[3], [0, 0.02], [1, 2]]


@pytest.mark.parametrize(("events", "length"), [(5, 0), (40, 0.5)])
def test_the_same_gain_moves_a_class_off_its_first_filter_only_if_it_has_many_events(events, length):
    true = [Event(2 * number, 2 * number + 1.3, "a") for number in range(events)]
    # In every fifth event, dips that a median fills leave too little for PSDS1.
    dips = [Event(event.onset + at, event.onset + at + 0.2, "a", 0) for event in true[::5] for at in (0.3, 0.8)]
    candidates = {"a": candidate_filters("median", {"length": [0, 0.5]})}
    chosen = tune_filters(candidates, *one_clip([*true, *dips], true), Criterion.of(SelectionSettings(), ["a"]))
    assert chosen["a"].length == length


def test_thresholds_keep_short_events_apart():
    true = [Event(number * 0.1, number * 0.1 + 0.06, "a") for number in range(20)]
    scored = [Event(0, 2, "a", 0.6), *(event._replace(confidence=0.8) for event in true)]
    assert tune_thresholds(*one_clip(scored, true, seconds=4, frame=0.01)) == {"a": pytest.approx(0.7)}


@pytest.mark.parametrize(("events", "threshold"), [(1, 0.13), (23, 0.02)])
def test_a_threshold_leaves_the_usual_one_only_as_far_as_its_events_warrant(events, threshold):
    true = [Event(number, number + 0.5, "a") for number in range(events)]
    faint = [event._replace(confidence=0.02) for event in true]
    tuned = tune_thresholds(*one_clip(faint, true, seconds=30, frame=0.1), usual=0.25, weight=1)
    assert tuned == {"a": pytest.approx(threshold)}


def test_the_selection_score_ranks_systems_that_psds1_or_event_map_cannot():
    true = [Event(10, 20, name) for name in CLASSES]
    criterion = Criterion.of(SelectionSettings(), CLASSES)
    one_class, none = (one_clip(true[:count], true) for count in (1, 0))
    assert psds(*one_class).value == psds(*none).value == 0
    assert criterion.score(*one_class) > criterion.score(*none)
    exact, short = one_clip(true, true), one_clip([event._replace(offset=16) for event in true], true)
    assert event_map(*exact) == event_map(*short) == 1
    assert criterion.score(*exact) > criterion.score(*short)
    assert Criterion.of(SelectionSettings(), [*DESED_CLASSES, "car"]).score(*one_class) == 0


@pytest.mark.parametrize("settings", [{"fixed": {"Bepe": {"length": 1}}}, {"candidates": {"Bepe": [{"length": 1}]}}])
def test_a_mistyped_class_is_refused_and_the_presets_classes_are_not(settings):
    check_postprocessing({"median": PostprocessorSettings(fixed={"Dog": {"length": 1}})}, ["Beep"])
    with pytest.raises(InputError, match=r"no class 'Bepe'\. Did you mean 'Beep'"):
        check_postprocessing({"median": PostprocessorSettings(**settings)}, ["Beep"])
