import json

import pytest
from made_up_systems import one_clip

from pmam_plugin.corpus.corpus import Recording
from pmam_plugin.evaluation.assessment import assess
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.labels.events import Event
from pmam_plugin.report.result_rows import class_table


def events_of(name, start, count):
    return [Event(start + 2 * number, start + 2 * number + 1, name) for number in range(count)]


def test_each_class_gets_its_figures_its_verdict_and_its_mistakes():
    good, lost, rare = events_of("good", 0, 20), events_of("lost", 40, 10), events_of("rare", 70, 2)
    confused = [event._replace(label="good", confidence=0.6) for event in lost[:4]]
    scores, reference = one_clip([*good[:16], *confused, *rare, Event(90, 91, "absent", 0.9)], [*good, *lost, *rare])
    training = [Recording("t", None, 60, tuple(good[:7])), Recording("w", None, 10, tags=("rare",))]
    found = json.loads(json.dumps(assess(scores, reference, dict.fromkeys(scores["x"].classes, 0.5), training)))
    rows = found["by_class"]
    assert [rows["good"][key] for key in ("training_events", "events", "ap", "precision", "recall")] == [
        7,
        20,
        0.8,
        0.8,
        0.8,
    ]
    assert (rows["rare"]["training_tags"], rows["absent"]["false_alarms"]) == (1, 1)
    assert [row["verdict"] for row in rows.values()] == ["not tested", "learned", "not learned", "too few to tell"]
    assert [verdict.split(": ")[-1] for verdict in found["verdicts"]] == ["lost.", "rare.", "absent."]
    assert found["confusions"] == {"good": {"lost": 4}}
    first_two = [(one["kind"], one["label"], one["onset"], one["true_label"]) for one in found["mistakes"][:2]]
    assert first_two == [("missed", "lost", 40, None), ("false alarm", "good", 40, "lost")]


def test_a_run_that_learned_nothing_and_a_small_test_are_told_so():
    verdicts = assess(*one_clip([], events_of("a", 0, 8)), {"a": 0.5})["verdicts"]
    assert "With 8 events, the set is too small" in verdicts[0]
    assert "The model has not learned" in verdicts[1]


def test_what_constant_scores_would_find_does_not_count_as_learned():
    constant = one_clip([Event(0, 1, "a")], [Event(0, 1, "a")], seconds=1)[0]["x"]
    events = {str(clip): [Event(0, 1, "a")] if clip % 3 else [] for clip in range(30)}
    found = assess(dict.fromkeys(events, constant), Reference(events, dict.fromkeys(events, 1), 30), {"a": 0.5})
    assert found["by_class"]["a"]["ap"] == pytest.approx(2 / 3)
    assert found["by_class"]["a"]["verdict"] == "not learned"


def test_joined_and_split_events_are_matched_one_to_one():
    calls = [Event(number, number + 0.8, "joined") for number in range(10)]
    pieces = events_of("split", 20, 6)
    found = assess(
        *one_clip([Event(0, 10, "joined"), *pieces], [*calls, Event(20, 31, "split")]), {"joined": 0.5, "split": 0.5}
    )
    figures = [
        [row[key] for key in ("events", "detected", "precision", "recall")] for row in found["by_class"].values()
    ]
    assert figures == [[10, 1, 1, 0.1], [1, 6, 1 / 6, 1]]


@pytest.mark.parametrize(
    ("threshold", "detected", "verdict"),
    [(0.1, "30", "weak"), (0.5, "10", "learned"), (0.8, "2", "weak"), (1, "0", "weak")],
)
def test_a_class_that_is_ranked_well_is_learned_only_if_its_threshold_finds_it(threshold, detected, verdict):
    true = events_of("a", 0, 10)
    scored = [event._replace(confidence=0.6) for event in true[2:]] + true[:2]
    scored += [event._replace(confidence=0.2) for event in events_of("a", 30, 20)]
    found = assess(*one_clip(scored, true), {"a": threshold}) | {"split": "test"}
    header, row = class_table(found)
    assert header[:4] == ["class", "test events", "detected", "AP"]
    assert (row[1:4], row[-1]) == (["10", detected, "1.00"], verdict)

    del found["by_class"]["a"]["detected"]  # as in a stored run
    assert class_table(found) == [header[:2] + header[3:], row[:2] + row[3:]]
