import unicodedata

import numpy as np
import pytest
from conftest import shared
from made_up_systems import random_system

from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.evaluate import evaluate_events, evaluate_scores
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.score_files import read_scores, write_score_folder
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.labels.desed import write_strong
from pmam_plugin.labels.events import Event


def test_score_files_are_matched_by_name_and_missing_ones_are_named(tmp_path):
    scores, reference = random_system(0)
    reference.events.update({clip: [e for e in found if e.offset < 2] for clip, found in reference.events.items()})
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
    assert (metrics["segment_f1"], metrics["segment_f1_micro"]) == pytest.approx((0.6935, 0.7547), abs=5e-5)


LABELS = "filename\tonset\toffset\tevent_label\n"
SCORES = "onset\toffset\tDog\n0\t1\t0.1\n1\t3\t0.9\n3\t5\t0.1\n5\t6\t0.95\n6\t10\t0.1\n"


def put(path, text):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text(text, "utf-8")
    return path


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "Café.TSV",
            "\ufeff" + SCORES.replace("onset\toffset\tDog", "Start (s)\tEnd time \t dog").replace("\n", "\r\n"),
        ),
        ("café.wav.tsv", "Scores of a system\n\n" + SCORES + "\t\t\n\n"),
        (unicodedata.normalize("NFD", "café.csv"), SCORES.replace("\t", ",")),
        ("test/café.txt", SCORES.replace("\t", ";").replace(".", ",")),
        ("café.tsv", "".join(f"{row or ''}\t{line}\n" for row, line in enumerate(SCORES.splitlines()))),
        (
            "café.tsv",
            "onset_ms\toffset_ms\tDog\n0\t1000\t.1\n1000\t3000\t.9\n3000\t5000\t.1\n5000\t6000\t.95\n6000\t10000\t.1",
        ),
    ],
)
def test_score_files_as_people_save_them_give_the_clean_files_figures(tmp_path, name, text):
    labels = put(tmp_path / "labels.tsv", LABELS + "café.wav\t1\t3\tDog\n")
    put(tmp_path / "clean/café.tsv", SCORES)
    put(tmp_path / "saved" / name, text)
    clean, saved = (evaluate_scores(str(tmp_path / folder), str(labels)) for folder in ("clean", "saved"))
    assert clean["event_map"] == 0.5
    assert list(saved["per_class"].values()) == list(clean["per_class"].values())


def test_two_files_that_could_be_one_clip_are_refused(tmp_path):
    for name in ("s/x/a.tsv", "s/y/a.tsv"):
        put(tmp_path / name, SCORES)
    with pytest.raises(InputError, match="both 'x/a' and 'y/a' could be the clip a"):
        evaluate_scores(tmp_path / "s", put(tmp_path / "labels.tsv", LABELS + "a.wav\t1\t3\tDog\n"))


@pytest.mark.parametrize(
    ("rows", "duration", "message"),
    [
        ("a.wav\t1\t3\tDog\n", 10_000, r"durations\.tsv: a lasts 10000 s, but its scores end at 10 s"),
        ("a.wav\t0.01\t0.1\tDog\n", 0.167, r"durations\.tsv: a lasts 0.167 s"),
        ("a.wav\t1000\t3000\tDog\n", 10, r"labels\.tsv: Dog in a lasts from 1000 to 3000 s, but the clip ends at 10"),
        ("a.wav\t1\t3\tDogs\n", 10, "no scores for the reference's classes Dogs. Did you mean 'Dog'"),
    ],
)
def test_a_reference_that_does_not_fit_the_scores_is_refused(tmp_path, rows, duration, message):
    put(tmp_path / "s/a.tsv", SCORES)
    durations = put(tmp_path / "durations.tsv", f"filename\tduration\na.wav\t{duration}\n")
    with pytest.raises(InputError, match=message):
        evaluate_scores(tmp_path / "s", put(tmp_path / "labels.tsv", LABELS + rows), durations)


def test_scores_that_are_padded_to_one_length_fit_shorter_clips(tmp_path):
    for name in ("s/a.tsv", "s/b.tsv"):
        put(tmp_path / name, SCORES)
    durations = put(tmp_path / "durations.tsv", "filename\tduration\na.wav\t10\nb.wav\t3\n")
    labels = put(tmp_path / "labels.tsv", LABELS + "a.wav\t9.9\t10.15\tDog\nb.wav\t1\t3\tDog\n")
    assert evaluate_scores(tmp_path / "s", labels, durations)["coverage"]["scored"] == 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1\t3\tAlarm bell", "where the reference has 'Alarm_bell'"),
        ("1\t3\t0", "none of its classes"),
        ("1000\t3000\tAlarm_bell", "must be in seconds"),
    ],
)
def test_events_that_do_not_fit_the_reference_are_refused(tmp_path, row, message):
    labels = put(tmp_path / "labels.tsv", LABELS + "a.wav\t1\t3\tAlarm_bell\n")
    with pytest.raises(InputError, match=message):
        evaluate_events(put(tmp_path / "events.tsv", f"{LABELS}a.wav\t{row}\n"), labels)


def test_evaluate_names_the_classes_that_it_does_not_score(tmp_path, pmam):
    labels = put(tmp_path / "labels.tsv", LABELS + "a.wav\t1\t3\tDog\n")
    events = put(tmp_path / "events.tsv", LABELS + "A.flac\t1\t3\tdog\nA.flac\t4\t5\tCat\n")
    printed = pmam("evaluate", "--events", events, "--reference", labels)
    assert "1.0000" in printed
    assert "no events of them: Cat." in printed


@pytest.mark.parametrize("mark", ["4.5\t6.5\tUnknown", "0\t4\tAnnotated"])
def test_what_the_labels_leave_unjudged_counts_in_no_score(tmp_path, mark):
    put(tmp_path / "s/a.tsv", SCORES)
    labels = put(tmp_path / "labels.tsv", f"{LABELS}a.wav\t1\t3\tDog\na.wav\t{mark}\n")
    metrics = evaluate_scores(tmp_path / "s", labels)
    assert [metrics[name] for name in ("event_map", "psds1", "collar_f1", "segment_f1", "mpauc")] == [1] * 5
    events = put(tmp_path / "events.tsv", LABELS + "a.wav\t1\t3\tDog\na.wav\t5\t6\tDog\n")
    assert evaluate_events(events, labels)["collar_f1"] == 1


def test_a_stored_reference_keeps_its_unjudged_stretches(tmp_path):
    reference = Reference(
        {"x": [Event(1, 2, "a")], "y": []}, {"x": 9.0, "y": 5.0}, 2, unjudged={"x": [(0, 1.5), (7, 9)]}
    )
    reference.write(tmp_path)
    stored = Reference.read(tmp_path / "labels.tsv", tmp_path / "durations.tsv")
    assert (stored.events, stored.unjudged_in("x"), stored.seconds) == (reference.events, [(0, 1.5), (7, 9)], 10.5)


def test_maestro_gets_the_same_mpauc_from_chunks_and_from_whole_recordings(tmp_path):
    whole = Scores(np.arange(41.0), np.random.default_rng(0).random((40, 1)), ("car",))
    starts = {f"street_1-{100 * start:06}-{100 * start + 1000:06}": start for start in range(0, 31, 5)}
    chunks = {
        clip: Scores(np.arange(11.0), whole.values[start : start + 10], ("car",)) for clip, start in starts.items()
    }
    write_score_folder(tmp_path / "chunks", chunks)
    write_score_folder(tmp_path / "whole", {"street_1": whole})
    loud = {
        f"{clip}.wav": [Event(at, at + 1, "car") for at in range(10) if found.values[at] > 0.8 or at % 5 == 0]
        for clip, found in chunks.items()
    }
    write_strong(tmp_path / "labels.tsv", loud)
    durations = put(tmp_path / "durations.tsv", "filename\tduration\nstreet_1.wav\t40\n")
    figures = [
        evaluate_scores(tmp_path / name, tmp_path / "labels.tsv", durations)["mpauc"] for name in ("chunks", "whole")
    ]
    assert 0.3 < figures[0] == figures[1] < 1
