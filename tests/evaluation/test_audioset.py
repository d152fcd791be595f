import numpy as np
import pytest
import sed_scores_eval
from made_up_systems import CLASSES, random_system, triples

from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.evaluate import evaluate_events, evaluate_scores
from pmam_plugin.evaluation.score_files import write_score_folder
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.labels.desed import write_strong

MIDS = {"a": "/m/0a", "b": "/t/dd0b", "c": "/g/1c", "Silence, unscored": "/m/0d"}


def video(clip):
    return f"-Y_{clip:_>8}"


@pytest.fixture
def system(tmp_path):
    """With AudioSet's two tables. The first clip has no events but of a class without scores, and some end late."""
    scores, reference = random_system(0, clips=30, noise=0.08)
    rows = [(clip, *event[:3]) for clip, events in reference.events.items() for event in events]
    lines = [f"{video(clip)}_30000\t{onset}\t{offset}\t{MIDS[name]}\n" for clip, onset, offset, name in rows]
    header = "segment_id\tstart_time_seconds\tend_time_seconds\tlabel\n"
    (tmp_path / "strong.tsv").write_text("".join([header, f"{video('0')}_30000\t0.000\t1.000\t/m/0d\n", *lines]))
    (tmp_path / "names.tsv").write_text("".join(f"{mid}\t{name}\n" for name, mid in MIDS.items()))
    return scores, reference.without_empty_clips()


@pytest.mark.parametrize("name", ["{}_30000", "Y{}_30000", "{}", "Y{}"])
def test_the_benchmarks_psds1_is_the_classes_mean_on_the_shared_classes_and_their_clips(name, system, tmp_path, pmam):
    scores, reference = system
    write_score_folder(tmp_path / "s", {name.format(video(clip)): found for clip, found in scores.items()})
    tables = {clip: scores[clip].table() for clip in reference.events}
    durations = {clip: scores[clip].end for clip in reference.events}
    penalised, by_class, *_ = sed_scores_eval.intersection_based.psds(
        tables, triples(reference), durations, dtc_threshold=0.7, gtc_threshold=0.7, alpha_st=1
    )
    expected = np.mean(list(by_class.values()))
    metrics = evaluate_scores(tmp_path / "s", tmp_path / "strong.tsv", class_names=tmp_path / "names.tsv")
    assert (metrics["psds1_macro"], metrics["psds1_dcase"]) == pytest.approx((expected, penalised))
    assert 0 < penalised < expected - 0.01

    files = ["--scores", tmp_path / "s", "--reference", tmp_path / "strong.tsv"]
    printed = pmam("evaluate", *files, "--class-names", tmp_path / "names.tsv")
    assert f"the clips that have events: {expected:.4f}" in printed
    assert "left out: Silence, unscored." in printed


def test_without_the_table_of_names_the_scores_must_go_by_mid(system, tmp_path):
    scores, _ = system
    write_score_folder(tmp_path / "names", {video(clip): found for clip, found in scores.items()})
    mids = tuple(MIDS[name] for name in CLASSES)
    write_score_folder(
        tmp_path / "mids", {video(clip): Scores(s.boundaries, s.values, mids) for clip, s in scores.items()}
    )
    assert set(evaluate_scores(tmp_path / "mids", tmp_path / "strong.tsv")["per_class"]) == set(mids)
    with pytest.raises(InputError, match="pass --class-names"):
        evaluate_scores(tmp_path / "names", tmp_path / "strong.tsv")
    (tmp_path / "names.tsv").write_text("/m/0a\ta\n\n/t/dd0b,b\n")
    with pytest.raises(InputError, match=r"names\.tsv, line 3: needs a label and its name"):
        evaluate_scores(tmp_path / "names", tmp_path / "strong.tsv", class_names=tmp_path / "names.tsv")


def test_events_are_scored_against_audiosets_table_and_may_come_in_one(system, tmp_path):
    write_strong(tmp_path / "found.tsv", {f"Y{video(clip)}.wav": events for clip, events in system[1].events.items()})
    assert (
        evaluate_events(tmp_path / "found.tsv", tmp_path / "strong.tsv", None, tmp_path / "names.tsv")["collar_f1"]
        == 0.75
    )
    assert evaluate_events(tmp_path / "strong.tsv", tmp_path / "strong.tsv")["collar_f1"] == 1
