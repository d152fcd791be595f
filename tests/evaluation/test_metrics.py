import itertools
from dataclasses import replace

import numpy as np
import pytest
import sed_eval
import sed_scores_eval
from made_up_systems import CLASSES, HALF, one_clip, random_system, tables, triples
from sklearn.metrics import average_precision_score

from pmam_plugin.evaluation.metrics.psds import PSDS1, PSDS2
from pmam_plugin.evaluation.metrics.summary import (
    event_map,
    event_metrics,
    file_metrics,
    psds,
    score_metrics,
    segment_metrics,
)
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.labels.events import Event, merge_overlaps


@pytest.mark.parametrize("scenario", [PSDS1, PSDS2])
@pytest.mark.parametrize(("seed", "levels"), list(itertools.product(range(4), [None, 5])))
@pytest.mark.parametrize("shape", [{}, {"clips": 40, "seconds": 4.0, "noise": 0.09}])  # few false alarms are allowed
def test_psds_equals_sed_scores_evals_own_counting(scenario, seed, levels, shape):
    scores, reference = random_system(seed, levels=levels, **shape)
    value, by_class, *_ = sed_scores_eval.intersection_based.psds(
        tables(scores), triples(reference), reference.durations, **scenario._asdict()
    )
    result = psds(scores, reference, scenario)
    assert 0 < np.mean(list(by_class.values())) < 1
    assert result.value == pytest.approx(value, abs=1e-12)
    assert result.by_class == pytest.approx(by_class, abs=1e-12)


@pytest.mark.parametrize(("seed", "noise"), [(0, 0.1), (1, 0.2), (2, 0.15)])
def test_f1_scores_equal_sed_scores_evals_on_the_full_scores(seed, noise):
    scores, reference = random_system(seed, noise=noise, seconds=7.5)
    metrics, inputs = score_metrics(scores, reference), (tables(scores), triples(reference))
    expected = {
        "collar_f1": sed_scores_eval.collar_based.fscore(
            *inputs, 0.5, onset_collar=0.2, offset_collar=0.2, offset_collar_rate=0.2
        ),
        "intersection_f1": sed_scores_eval.intersection_based.fscore(
            *inputs, 0.5, dtc_threshold=0.5, gtc_threshold=0.5
        ),
        "segment_f1": sed_scores_eval.segment_based.fscore(*inputs, reference.durations, 0.5, segment_length=1),
    }
    for name, (f1, *_) in expected.items():
        assert (metrics[name], metrics[f"{name}_micro"]) == pytest.approx((f1["macro_average"], f1["micro_average"]))


def sed_evals_f1_scores(detections, reference):
    def rows(events):
        return [{"onset": event.onset, "offset": event.offset, "event_label": event.label} for event in events]

    scorers = {
        "collar_f1": sed_eval.sound_event.EventBasedMetrics(list(CLASSES), t_collar=0.2, percentage_of_length=0.2),
        "segment_f1": sed_eval.sound_event.SegmentBasedMetrics(list(CLASSES), time_resolution=1.0),
    }
    figures = {}
    for name, scorer in scorers.items():
        for clip, events in reference.events.items():
            scorer.evaluate(rows(events), rows(detections.get(clip, [])))
        figures[name] = scorer.results_class_wise_average_metrics()["f_measure"]["f_measure"]
        figures[f"{name}_micro"] = scorer.results_overall_metrics()["f_measure"]["f_measure"]
    return figures


@pytest.mark.parametrize(("seed", "decimals"), list(itertools.product(range(4), [1, 3])))
def test_the_f1_scores_of_events_equal_sed_evals(seed, decimals):
    """With one decimal, many differences are exactly a collar. Some detections overlap, and some clips have none."""
    rng = np.random.default_rng(seed)

    def event(onset, length, label):
        onset = round(abs(float(onset)), decimals)
        return Event(onset, round(onset + max(float(length), 0.1), decimals), label)

    true = {
        str(clip): merge_overlaps(event(rng.uniform(0, 9), rng.exponential(), name) for name in CLASSES * (clip % 4))
        for clip in range(16)
    }
    detections = {
        clip: [
            event(onset + rng.normal(0, 0.2), offset - onset + rng.normal(0, 0.2), label)
            for onset, offset, label, _ in [*true[clip], Event(11, 12, "a")]
            for _ in range(rng.integers(3))
        ]
        for clip in list(true)[:-2]
    }
    reference = Reference(true, {}, len(true))
    expected, metrics = sed_evals_f1_scores(detections, reference), event_metrics(detections, reference)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-12)
    assert 0.1 < metrics["collar_f1"] < metrics["segment_f1"] < 1


def test_false_alarms_in_empty_clips_count_except_in_the_challenges_figure():
    edges = np.array([0.0, 1, 2])
    scores = {"x": Scores(edges, np.array([[0.6], [0]]), ("a",)), "y": Scores(edges, np.array([[0.9], [0]]), ("a",))}
    metrics = score_metrics(scores, Reference({"x": [Event(0, 1, "a")], "y": []}, {"x": 36.0, "y": 36.0}, 2))
    assert (metrics["psds1"], metrics["psds1_dcase"]) == pytest.approx((0.5, 1))  # one false alarm is 50 an hour


@pytest.mark.parametrize(("seed", "levels"), list(itertools.product(range(3), [None, 5])))
def test_event_map_is_the_area_under_sed_scores_evals_interpolated_curves(seed, levels):
    scores, reference = random_system(seed, levels=levels)
    curves = sed_scores_eval.intersection_based.precision_recall_curve(tables(scores), triples(reference), **HALF)
    expected = {
        name: sum((high - low) * precision[recall >= high].max() for low, high in itertools.pairwise(np.unique(recall)))
        for name, (precision, recall, *_) in curves.items()
    }
    metrics = score_metrics(scores, reference)
    assert {name: figures["ap"] for name, figures in metrics["per_class"].items()} == pytest.approx(expected)
    assert metrics["event_map"] == event_map(scores, reference) == pytest.approx(np.mean([*expected.values()]))
    assert 0.05 < metrics["event_map"] < 1


def test_segment_figures_equal_sed_scores_evals():
    scores, reference = random_system(0, clips=30)
    reference = replace(reference, durations={clip: found.end for clip, found in scores.items()})
    inputs = (tables(scores), triples(reference), reference.durations)
    library = sed_scores_eval.segment_based
    expected = {
        "mpauc": library.auroc(*inputs, segment_length=1, max_fpr=0.1)[0]["mean"],
        "mauc": library.auroc(*inputs, segment_length=1)[0]["mean"],
        "segment_f1_best": library.best_fscore(*inputs, segment_length=1)[0]["macro_average"],
    }
    metrics = segment_metrics(scores, reference)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_a_class_that_is_in_every_segment_has_no_auc_and_makes_no_nan():
    true = [Event(0, 100, "always"), Event(3, 5, "once")]
    assert segment_metrics(*one_clip(true, true))["mpauc"] == 1
    assert segment_metrics(*one_clip(true[:1], true[:1])) == {}


@pytest.mark.parametrize(("seed", "levels"), list(itertools.product(range(3), [None, 5])))
def test_file_map_is_scikit_learns_average_precision_of_the_clips_highest_scores(seed, levels):
    scores, reference = random_system(seed, clips=30, levels=levels)
    present = [[name in {event.label for event in reference.events[clip]} for name in CLASSES] for clip in scores]
    expected = average_precision_score(present, [found.values.max(0) for found in scores.values()])
    assert file_metrics(scores, reference) == {"file_map": pytest.approx(expected)}
    assert expected < 1


def test_file_map_ignores_what_was_not_judged_and_needs_a_clip_without_the_class():
    scores, reference = one_clip([Event(1, 2, "a", 0.6)], [Event(1, 2, "a")])
    assert file_metrics(scores, reference) == {}
    scores["y"] = one_clip([Event(5, 6, "a", 0.9)], [])[0]["x"]
    reference = replace(reference, events=reference.events | {"y": []})
    assert file_metrics(scores, reference) == {"file_map": 0.5}
    assert file_metrics(scores, replace(reference, unjudged={"y": [(4, 7)]})) == {"file_map": 1}
    assert file_metrics(scores, replace(reference, unjudged={"y": [(0, 100)]})) == {}


def figures_of(metrics):
    return {name: value for name, value in metrics.items() if isinstance(value, float)}


def test_an_unjudged_stretch_counts_as_if_it_were_cut_off():
    scores, reference = random_system(3)
    rng = np.random.default_rng(0)
    longer = {
        clip: Scores.joined([found, Scores(np.append(found.end, np.arange(8.0, 30)), np.zeros((22, 3)), CLASSES)])
        for clip, found in scores.items()
    }
    longer = {
        clip: replace(
            found, values=np.where(found.boundaries[:-1, None] >= 10, rng.random(found.values.shape), found.values)
        )
        for clip, found in longer.items()
    }
    quiet = {clip: found.between(0, 10) for clip, found in longer.items()}
    whole = replace(reference, durations=dict.fromkeys(scores, 500.0), unjudged={clip: [(10, 310)] for clip in scores})
    expected = figures_of(score_metrics(quiet, reference))
    assert figures_of(score_metrics(longer, whole)) == pytest.approx(expected)
    assert score_metrics(longer, replace(whole, unjudged={}))["event_map"] < expected["event_map"] - 0.05


def test_a_detection_of_an_unknown_sound_is_no_false_alarm_though_it_overhangs():
    true = [Event(10, 12, "a"), Event(50, 52, "a")]
    detected = [Event(10, 12, "a", 0.6), Event(19.8, 22.3, "a", 0.9), Event(49, 60, "a", 0.7)]
    scores, reference = one_clip(detected, true)
    reference = replace(reference, unjudged={"x": [(20, 22), (45, 70)]})
    for metrics in (score_metrics(scores, reference), event_metrics({"x": detected}, reference)):
        assert metrics["collar_f1"] == metrics["intersection_f1"] == 1
    assert event_map(scores, reference) == psds(scores, reference).value == 1
    long_overhang, _ = one_clip([*detected, Event(22, 26, "a", 0.9)], true)
    assert score_metrics(long_overhang, reference)["intersection_f1"] == pytest.approx(0.8)


def test_a_class_is_scored_only_where_it_was_looked_for(tmp_path):
    scores, reference = random_system(0, clips=30)
    late, *early = reference.classes
    older = list(reference.events)[::2]
    events = reference.events | {clip: [e for e in reference.events[clip] if e.label != late] for clip in older}
    unjudged = {clip: [(0, reference.durations[clip])] for clip in older}
    judged_for = {clip: [Event(*unjudged[clip][0], name) for name in early] for clip in older}
    replace(reference, events=events, unjudged=unjudged, judged_for=judged_for).write(tmp_path)
    found = score_metrics(scores, Reference.read(tmp_path / "labels.tsv", tmp_path / "durations.tsv"))["per_class"]
    newer = score_metrics(scores, reference.only(events.keys() - older))["per_class"]
    whole = score_metrics(scores, reference)["per_class"]
    for name, expected in {late: newer[late], **{name: whole[name] for name in early}}.items():
        assert (found[name]["ap"], found[name]["psds1"]) == pytest.approx((expected["ap"], expected["psds1"]))
