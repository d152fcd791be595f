import pytest
from conftest import shared
from made_up_systems import random_system

from pmam_plugin.corpus.labels import Event, write_strong
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.folders import evaluate_events, evaluate_scores
from pmam_plugin.evaluation.scores import read_scores, write_score_folder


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
