import itertools
import math

import numpy as np
import pandas as pd
import pytest
from conftest import shared

from pmam_plugin.config.decoding_settings import PostprocessorSettings
from pmam_plugin.corpus.labels import Event, merge_overlaps, write_strong
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.folders import evaluate_events, evaluate_scores
from pmam_plugin.evaluation.library import sed_scores_eval
from pmam_plugin.evaluation.metrics import psds, score_metrics
from pmam_plugin.evaluation.postprocess import Filter, median, postprocess, segments
from pmam_plugin.evaluation.psds import PSDS1, PSDS2
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores, Track, read_score_folder, read_scores, write_score_folder
from pmam_plugin.evaluation.sebb import find_boxes, sebb
from pmam_plugin.evaluation.tuning import candidate_filters, tune_filters, tune_thresholds, untuned_filters

CLASSES = ("a", "b", "c")


def random_system(seed, clips=12, levels=None, noise=0.25, seconds=200.0):
    """Noisy scores for random events. Clips count as long ones, so that PSDS allows some false alarms."""
    rng, scores, events = np.random.default_rng(seed), {}, {}
    for clip in map(str, range(clips)):
        edges = (np.arange(rng.integers(40, 120)) * 0.05).round(6)
        spans = [(rng.uniform(0, edges[-1]), rng.uniform(0.1, 1.5), c) for c in CLASSES * 2 if rng.random() < 0.5]
        events[clip] = merge_overlaps(Event(round(a, 2), round(a + n, 2), c) for a, n, c in spans if clip != "0")
        values = rng.normal(0.3, noise, (len(edges) - 1, 3))
        for event in events[clip]:
            values[(edges[:-1] >= event.onset) & (edges[:-1] < event.offset), CLASSES.index(event.label)] += 0.45
        values = values.clip(0, 1)
        scores[clip] = Scores(edges, (values * levels).round() / levels if levels else values, CLASSES)
    return scores, Reference(events, dict.fromkeys(events, seconds), clips)


def tables(scores):
    return {clip: clip_scores.table() for clip, clip_scores in scores.items()}


@pytest.mark.parametrize("scenario", [PSDS1, PSDS2])
@pytest.mark.parametrize(("seed", "levels"), list(itertools.product(range(4), [None, 5])))
@pytest.mark.parametrize("shape", [{}, {"clips": 40, "seconds": 4.0, "noise": 0.09}])  # few false alarms are allowed
def test_psds_equals_sed_scores_evals_own_counting(scenario, seed, levels, shape):
    scores, reference = random_system(seed, levels=levels, **shape)
    value, by_class, *_ = sed_scores_eval.intersection_based.psds(
        tables(scores), reference.triples(), reference.durations, **scenario._asdict()
    )
    result = psds(scores, reference, scenario)
    assert 0 < np.mean(list(by_class.values())) < 1
    assert result.value == pytest.approx(value, abs=1e-12)
    assert result.by_class == pytest.approx(by_class, abs=1e-12)


def test_f1_scores_equal_sed_scores_evals_on_the_full_scores():
    scores, reference = random_system(0, noise=0.1)
    metrics, inputs = score_metrics(scores, reference), (tables(scores), reference.triples())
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


def test_false_alarms_in_empty_clips_count_except_in_the_challenges_figure():
    edges = np.array([0.0, 1, 2])
    scores = {"x": Scores(edges, np.array([[0.6], [0]]), ("a",)), "y": Scores(edges, np.array([[0.9], [0]]), ("a",))}
    metrics = score_metrics(scores, Reference({"x": [Event(0, 1, "a")], "y": []}, {"x": 36.0, "y": 36.0}, 2))
    assert (metrics["psds1"], metrics["psds1_dcase"]) == pytest.approx((0.5, 1))  # one false alarm is 50 an hour


def slow_boxes(track, length, merge_abs, merge_rel):
    """The method's four steps on a grid of whole numbers, where the arithmetic is exact."""
    values, half = track.values.tolist(), length // 2
    change = [sum(values[t : t + half]) - sum(values[max(t - half, 0) : t]) for t in range(len(values) + 1)]
    runs = [list(times) for _, times in itertools.groupby(range(len(change)), change.__getitem__)]
    edges = []
    for number, run in enumerate(runs):
        here = change[run[0]]
        before = change[run[0] - 1] if number else -math.inf
        after = change[run[-1] + 1] if number + 1 < len(runs) else math.inf
        if before < here > after:
            edges.append(run[0])
        elif before > here < after:
            edges.append(run[-1])
    boxes = list(zip(edges[::2], edges[1::2], strict=True))
    merged = [list(boxes[0])]
    for left, right in itertools.pairwise(boxes):
        gap, peaks = min(values[left[1] : right[0]]), [max(values[slice(*box)]) for box in (left, right)]
        if all(peak - gap < merge_abs and (peak + 0.001) / (gap + 0.001) < merge_rel for peak in peaks):
            merged[-1][1] = right[1]
        else:
            merged.append(list(right))
    return [(onset, offset, np.mean(values[onset:offset])) for onset, offset in merged]


@pytest.mark.parametrize("seed", range(20))
def test_csebb_equals_the_slow_method(seed):
    rng = np.random.default_rng(seed)
    values = np.repeat(rng.integers(1, 9, 25), rng.integers(1, 7, 25)).astype(float)
    track, settings = Track(np.arange(len(values) + 1.0), values), (6, *[(4, math.inf), (math.inf, 2.5)][seed % 2])
    np.testing.assert_allclose(boxes_of(track, *settings), slow_boxes(track, *settings))


def test_csebb_reproduces_the_authors_boxes():
    folder = shared("sebb")
    scores, boxes = read_score_folder(folder / "scores"), pd.read_csv(folder / "boxes.tsv", sep="\t")
    groups = boxes.groupby(["step_filter_length", "merge_abs", "merge_rel", "clip", "event_label"])
    assert len(groups) == 108
    for (*settings, clip, label), expected in groups:
        found = boxes_of(scores[clip].track(label), *settings)
        np.testing.assert_allclose(found[:, :2], expected[["onset", "offset"]], atol=1e-9)
        np.testing.assert_allclose(found[:, 2], expected["confidence"], atol=2e-5)


def test_thresholds_keep_or_drop_boxes_and_never_move_them():
    values = np.concatenate([np.zeros(10), np.linspace(0.7, 0.9, 20), np.zeros(20), np.full(10, 0.3), np.zeros(10)])
    boxed = Scores.from_tracks({"a": sebb(np.arange(71) / 10, values[None], 0.4, 0.2)[0]})
    assert boxed.events(0.1) == [Event(1, 3, "a"), Event(5, 6, "a")]
    assert boxed.events(0.75) == [Event(1, 3, "a")]


@pytest.mark.parametrize("method", ["median", "sebb", "segments"])
@pytest.mark.parametrize("values", [[0.4], [0.0] * 30, [1.0] * 30, [0.1, 0.9]])
def test_post_processing_spans_the_clip_whatever_the_scores(method, values):
    (result,) = Filter.checked(method)([Track(np.arange(len(values) + 1) * 0.02, np.array(values))])
    assert result.boundaries[[0, -1]] == pytest.approx([0, 0.02 * len(values)])
    assert (np.diff(result.boundaries) > 0).all()
    assert min(values) - 1e-9 <= result.values.max() <= max(values) + 1e-9


def test_median_and_segments_by_hand():
    track = Track(np.arange(8) * 0.5, np.array([0, 1, 0, 0, 1, 1, 1.0]))
    assert median(track.boundaries, track.values[None], 1.5)[0].values.tolist() == [0, 0, 0, 0, 1, 1, 1]
    assert segments(track.boundaries, track.values[None])[0].values.tolist() == [0.5, 0, 1, 1]
    assert segments(track.boundaries, track.values[None])[0].boundaries.tolist() == [0, 1, 2, 3, 3.5]


@pytest.mark.parametrize("method", ["median", "sebb"])
def test_tuning_beats_the_default_on_its_own_data(method):
    scores, reference = random_system(1)
    results = [
        psds(postprocess(scores, filters), reference).by_class
        for filters in (
            dict.fromkeys(CLASSES, Filter.checked(method)),
            tune_filters(method, scores, reference, CLASSES),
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


def test_score_files_are_matched_by_name_and_missing_ones_are_named(tmp_path):
    scores, reference = random_system(0)
    write_score_folder(tmp_path / "s", scores)
    write_strong(tmp_path / "ref.tsv", {f"{clip}.wav": events for clip, events in reference.events.items()})
    expected = evaluate_scores(tmp_path / "s", tmp_path / "ref.tsv")
    scores["3"].table()[["c", "offset", "a", "b", "onset"]].to_csv(tmp_path / "s" / "3.tsv", sep="\t", index=False)
    assert evaluate_scores(tmp_path / "s", tmp_path / "ref.tsv") == expected
    (tmp_path / "s" / "3.tsv").unlink()
    with pytest.raises(InputError, match=r"no scores for 1 of the 12 clips .*: 3\."):
        evaluate_scores(tmp_path / "s", tmp_path / "ref.tsv")
    coverage = evaluate_scores(tmp_path / "s", tmp_path / "ref.tsv", allow_missing=True)["coverage"]
    assert (coverage["scored"], coverage["listed"], coverage["missing"]) == (11, 12, ["3"])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("0\t1\t0.5\n1\t2\t\n", "line 3: has a cell"),
        ("0\t1\t0.5\n1.5\t2\t0\n", "line 2: does not end where"),
        ("0\t1\tx\n", "numbers"),
        ("", "at least one row"),
    ],
)
def test_a_bad_score_file_is_named(tmp_path, rows, message):
    (tmp_path / "x.tsv").write_text("onset\toffset\ta\n" + rows)
    with pytest.raises(InputError, match=rf"x\.tsv.*{message}"):
        read_scores(tmp_path / "x.tsv")


def test_a_class_that_is_never_detected_counts_as_zero(tmp_path):
    write_strong(tmp_path / "ref.tsv", {"x.wav": [Event(0, 1, "a"), Event(2, 3, "b")]})
    write_strong(tmp_path / "found.tsv", {"x.wav": [Event(0.1, 1, "a")]})
    metrics = evaluate_events(tmp_path / "found.tsv", tmp_path / "ref.tsv")
    assert (metrics["collar_f1"], metrics["segment_f1"], metrics["intersection_f1"]) == (0.5, 0.5, 0.5)


def test_a_published_systems_events_get_sed_evals_figures():
    folder = shared("desed")
    metrics = evaluate_events(folder / "baseline_events.csv", folder / "validation.tsv")
    assert (metrics["collar_f1"], metrics["collar_f1_micro"]) == pytest.approx((0.3987, 0.4095), abs=5e-5)


def boxes_of(track, *settings):
    return np.column_stack(find_boxes(track.boundaries, track.values[None], *settings)[1:])


@pytest.mark.parametrize("method", ["median", "sebb", "segments"])
def test_tracks_that_go_through_together_do_not_affect_each_other(method):
    rng, chosen = np.random.default_rng(0), Filter.checked(method)
    tracks = [
        Track(np.arange(n + 1) * 0.04, rng.random(n).round(1) * rng.integers(3) / 2) for n in [80] * 9 + [1, 1, 5, 80]
    ]
    for track, together in zip(tracks, chosen(tracks), strict=True):
        np.testing.assert_equal(together, chosen([track])[0])


def test_a_grid_replaces_the_usual_candidates_and_the_default():
    grid = {"step_filter_length": [0.7, 0.2], "merge_rel": [4.0]}
    expected = [Filter("sebb", {"step_filter_length": length, "merge_rel": 4.0}) for length in (0.7, 0.2)]
    assert candidate_filters("sebb", grid) == expected
    assert untuned_filters("sebb", PostprocessorSettings(grid=grid), ["a"]) == {"a": expected[0]}
    with pytest.raises(InputError, match="Did you mean 'length'"):
        candidate_filters("median", {"lenght": [1.0]})
