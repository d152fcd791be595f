import threading
from collections import Counter

import numpy as np
import pytest
import soundfile
import torch
from conftest import noise, write_tone
from detecting import busy_detector, joined_test_clips, rows_of, spans

from pmam_plugin import Detector, InputError, prediction
from pmam_plugin.audio.finding import name_inputs
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.evaluation.score_files import read_scores
from pmam_plugin.labels.desed import read_strong
from pmam_plugin.prediction import Scorer
from pmam_plugin.prediction.batch import predict as recordings
from pmam_plugin.prediction.batch.shards import Shard
from pmam_plugin.prepare.init import initialise


@pytest.fixture(scope="module")
def recording(data_file):
    return joined_test_clips(data_file)


@pytest.fixture(scope="module")
def busy(detector, recording):
    return busy_detector(detector, recording)


def read_as_labels(audio, labels):
    corpus = load_corpus(initialise(audio, [labels], labels.parent / "data" / labels.name, validation=0, test=0))
    return {recording.path.name: spans(recording.events) for recording in corpus.splits["strong"].recordings}


def test_every_output_holds_the_same_events(busy, recording, tmp_path):
    path = tmp_path / "in" / "=é $x$.wav"
    path.parent.mkdir()
    soundfile.write(path, recording, 16_000, "FLOAT")
    assert prediction.predict(busy, [path.parent], tmp_path / "out", formats=["audacity", "raven", "plots"]) == {}
    expected = spans(busy.predict(path.parent)[path.name])
    assert len(expected) > 5
    assert spans(read_strong(tmp_path / "out/events.tsv")[path.name]) == expected
    assert "\n=" not in (tmp_path / "out/events.tsv").read_text()
    for folder in ("audacity", "raven"):
        assert read_as_labels(path.parent, tmp_path / "out" / folder) == {path.name: expected}
    np.testing.assert_allclose(
        read_scores(tmp_path / "out/scores/=é $x$.tsv").values, busy.scores(path).values, atol=1e-6
    )
    assert (tmp_path / "out/plots/=é $x$.png").read_bytes().startswith(b"\x89PNG")


def test_a_bad_file_is_reported_and_the_rest_finish(finished_run, tmp_path, pmam):
    for seconds, name in enumerate(("a.wav", "d.wav"), 3):
        write_tone(tmp_path / "in" / name, seconds)
    (tmp_path / "in/b.wav").write_bytes(b"no audio at all")
    (tmp_path / "in/._a.wav").write_bytes(b"litter")
    soundfile.write(tmp_path / "in/c.wav", np.append(noise(70), np.nan), 16_000, "FLOAT")
    command = ["predict", finished_run, tmp_path / "in", tmp_path / "gone.wav", "--out", tmp_path / "out"]
    printed = pmam(*command, status=1)
    assert all(cause in printed for cause in ("b.wav: ", "c.wav: holds samples that are NaN", "gone.wav: no such"))
    assert sorted(path.name for path in (tmp_path / "out/scores").iterdir()) == ["a.tsv", "d.tsv"]
    assert list(read_strong(tmp_path / "out/events.tsv")) == ["a.wav", "d.wav"]
    write_tone(tmp_path / "in/b.wav")
    (tmp_path / "in/c.wav").unlink()
    assert "2 of the 3 files are done already" in pmam(*command[:3], *command[4:])
    assert list(read_strong(tmp_path / "out/events.tsv")) == ["a.wav", "b.wav", "d.wav"]
    assert not (tmp_path / "out/failed.tsv").exists()


def test_inputs_with_the_same_name_keep_apart(tmp_path):
    for name in ("x/a.wav", "y/a.wav", "y/a.flac", "y/A.wav", "y/a.wav.wav"):
        write_tone(tmp_path / name, 0.1)
    found = name_inputs([tmp_path / "x", tmp_path / "y", tmp_path / "x/a.wav"])
    assert len({one.id.casefold() for one in found}) == len({one.name for one in found}) == len(found) == 5
    assert [one[1:] for one in name_inputs([tmp_path / "x/a.wav"])] == [("a.wav", "a")]


@pytest.fixture
def season(recording, tmp_path):
    for number in range(5):
        path = tmp_path / "season" / f"day {number % 2}" / f"{number}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, recording[number * 40_000 :][: 30_000 + 9000 * number], 16_000)
    return tmp_path / "season"


def events_in(out):
    return {name: spans(events) for name, events in read_strong(out / "events.tsv").items()}


def expected_in(detector, folder):
    return {name: spans(events) for name, events in detector.predict(folder).items()}


def test_the_tables_give_confidences_counts_and_one_raven_table(busy, season, tmp_path):
    prediction.predict(busy, [season], tmp_path / "out", scores=False)
    expected = busy.predict(season)
    written = read_strong(tmp_path / "out/events.tsv")
    counts = {row["filename"]: row for row in rows_of(tmp_path / "out/counts.tsv")}
    labels = read_as_labels(season, tmp_path / "out/all.selections.txt")
    for name, events in expected.items():
        assert [e.confidence for e in written[name]] == pytest.approx([e.confidence for e in events], abs=1e-4)
        assert Counter({label: int(counts[name][label]) for label in busy.classes}) == Counter(e.label for e in events)
        assert labels[(season / name).name] == spans(events) != []
    last = rows_of(tmp_path / "out/all.selections.txt")[-1]
    before = sum(float(row["duration"]) for row in list(counts.values())[:-1])
    assert float(last["Begin Time (s)"]) == pytest.approx(before + float(last["File Offset (s)"]))
    assert not (tmp_path / "out/scores").exists()


@pytest.fixture
def scored(monkeypatch):
    """The names of the files that go through the model."""
    names = []
    detect = recordings.detect_in_files

    def noting(engines, files, *rest):
        names.extend(file.name for file in files)
        return detect(engines, files, *rest)

    monkeypatch.setattr(recordings, "detect_in_files", noting)
    return names


def test_it_continues_after_a_kill_and_takes_only_new_files(busy, season, tmp_path, scored):
    out = tmp_path / "out"
    prediction.predict(busy, [season], out)
    (journal,) = (out / ".progress").glob("*.jsonl")
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(lines[:2]) + lines[2][:50])  # as a kill leaves it
    (out / "events.tsv").unlink()
    scored.clear()
    prediction.predict(busy, [season], out)
    assert scored == ["day 0/4.wav", "day 1/1.wav", "day 1/3.wav"]
    assert events_in(out) == expected_in(busy, season)

    write_tone(season / "new.wav")
    moved = season.rename(tmp_path / "moved")
    scored.clear()
    (moved / "day 0/0.wav").unlink()
    prediction.predict(busy, [moved], out)
    write_tone(moved / "day 1/5.wav", pitch=300)
    prediction.predict(busy, [moved], out)
    assert scored == ["new.wav", "day 1/5.wav"]
    assert events_in(out).items() > expected_in(busy, moved).items()
    assert str(moved / "day 1/3.wav") in (out / "all.selections.txt").read_text()


def test_a_new_file_never_takes_the_name_of_a_finished_one(busy, tmp_path):
    for site, seconds in (("north", 1), ("south", 2)):
        prediction.predict(busy, [write_tone(tmp_path / site / "001.wav", seconds).parent], tmp_path / "out")
    durations = {row["filename"]: float(row["duration"]) for row in rows_of(tmp_path / "out/counts.tsv")}
    assert durations == {"001.wav": 1, str(tmp_path / "south/001.wav").lstrip("/"): 2}
    assert read_scores(tmp_path / "out/scores/001.tsv").end == 1


def test_a_folder_is_continued_only_with_the_same_detector(busy, season, tmp_path):
    prediction.predict(busy, [season / "day 1"], tmp_path / "out")
    busy.save(tmp_path / "model")
    other = Detector.load(tmp_path / "model", "cpu")
    assert prediction.predict(other, [season / "day 1"], tmp_path / "out") == {}
    next(other.members[0].model.parameters()).data += 1
    for changed, what in ((other, "model"), (busy.adjusted(0.9), "thresholds")):
        with pytest.raises(InputError, match=f"another choice of {what}"):
            prediction.predict(changed, [season], tmp_path / "out")
    with pytest.raises(InputError, match="already holds something"):
        prediction.predict(busy, [season], season)


def test_the_tasks_of_a_job_array_do_each_file_once(busy, season, tmp_path, monkeypatch, scored):
    for key, value in {"MIN": 2, "MAX": 6, "STEP": 2, "COUNT": 3}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{key}", str(value))
    for task in ("6", "2", "4"):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
        prediction.predict(busy, [season], tmp_path / "out", shard="slurm")
        assert len(events_in(tmp_path / "out")) == len(scored)
    assert len(set(scored)) == len(scored) == 5
    assert events_in(tmp_path / "out") == expected_in(busy, season)
    monkeypatch.setenv("SLURM_ARRAY_TASK_MAX", "9")
    for text, message in (("slurm", "without gaps"), ("0/4", "counted from 1"), ("two", "K/N")):
        with pytest.raises(InputError, match=message):
            Shard.parse(text)


def test_two_processes_give_what_one_gives(busy, season, tmp_path):
    expected = expected_in(busy, season)
    (season / "bad.wav").write_text("no audio")
    assert list(prediction.predict(busy, [season], tmp_path / "out", devices=["cpu", "cpu"])) == ["bad.wav"]
    assert len(list((tmp_path / "out/.progress").glob("*.jsonl"))) == 2
    assert events_in(tmp_path / "out") == expected


def test_threads_give_what_one_gives_to_the_bit(busy, recording, season, tmp_path, monkeypatch):
    soundfile.write(season / "long.wav", np.tile(recording, 4), 16_000)
    soundfile.write(season / "day 0/bad.wav", np.append(noise(70), np.nan), 16_000, "FLOAT")
    score_clips, threads = Scorer.score_clips, set()

    def noting(*arguments):
        threads.add((threading.current_thread(), torch.get_num_threads()))
        return score_clips(*arguments)

    monkeypatch.setattr(Scorer, "score_clips", noting)
    before = torch.get_num_threads()
    try:
        for cores in (1, 2):
            torch.set_num_threads(cores)
            assert list(prediction.predict(busy, [season], tmp_path / str(cores))) == ["day 0/bad.wav"]
            assert torch.get_num_threads() == cores
    finally:
        torch.set_num_threads(before)
    assert [cores for _, cores in threads] == [1, 1, 1]
    for name in ("events.tsv", "scores/long.tsv", "scores/day 1/3.tsv"):
        assert (tmp_path / "1" / name).read_bytes() == (tmp_path / "2" / name).read_bytes()


def test_the_command_takes_thresholds_classes_and_a_channel(finished_run, detector, tmp_path, pmam):
    soundfile.write(tmp_path / "a.wav", np.column_stack([np.zeros(32_000), noise(2)]), 16_000, "FLOAT")
    command = ["predict", finished_run, tmp_path / "a.wav", "--out", tmp_path / "out", "--precision", "fp32"]
    pmam(
        *command,
        "--classes",
        "beep,Hiss",
        "--threshold",
        "Hiss=1",
        "--threshold",
        "0",
        "--channel",
        2,
        "--method",
        "median",
    )
    assert events_in(tmp_path / "out") == {"a.wav": [(0, 2, "Beep")]}
    assert rows_of(tmp_path / "out/all.selections.txt")[0]["Channel"] == "2"
    expected = detector.scores(noise(2), 16_000).only(["Beep", "Hiss"])
    np.testing.assert_allclose(read_scores(tmp_path / "out/scores/a.tsv").values, expected.values, atol=1e-6)
    assert "no class 'Bepe'. Did you mean 'Beep'" in pmam(*command, "--classes", "Bepe", status=1)
    assert "between 0 and 1, not 50" in pmam(*command, "--threshold", 50, status=1)
