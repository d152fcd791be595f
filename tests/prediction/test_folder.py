import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from conftest import ROOT
from detecting import bursts, rows_of, stored_detector
from scipy.signal import resample_poly

from pmam_plugin import Detector, InputError
from pmam_plugin.audio.finding import Input
from pmam_plugin.labels.events import Event
from pmam_plugin.prediction import Scorer, predict
from pmam_plugin.prediction.batch.folder import ResultsFolder
from pmam_plugin.prediction.batch.formats import write_audacity, write_raven
from pmam_plugin.prediction.batch.journal import Entry
from pmam_plugin.prediction.detector import ClassBand


@pytest.fixture(scope="module")
def detector():
    return stored_detector()


def durations(out):
    return {row["filename"]: float(row["duration"]) for row in rows_of(out / "counts.tsv")}


def raven_paths(out):
    return {Path(row["Begin Path"]) for row in rows_of(out / "all.selections.txt")}


def add_line(path, line):
    path.write_text(path.read_text() + line + "\n")


def convert(path):
    soundfile.write(path.with_suffix(".flac"), *soundfile.read(path, dtype="int16"))


@pytest.mark.parametrize("seed", range(4))
def test_whatever_happens_to_the_files_each_recording_counts_once(detector, tmp_path, seed):
    """Every recording has a length of its own, by which it is known here."""
    rng = random.Random(seed)
    home = tmp_path / "0"
    seen = set()
    for step in range(1, 40):
        files = sorted((home / "audio").rglob("*.*"))
        place = home / "audio" / rng.choice(["", "north", "south"]) / f"{rng.randrange(4)}.wav"
        place.parent.mkdir(parents=True, exist_ok=True)
        action = rng.choice(["record", "record", "move", "copy", "link", "convert", "delete", "move all", "predict"])
        file = rng.choice(files) if files else None
        if action == "record" or not file:
            place.unlink(missing_ok=True)
            bursts(place, step, 1 + step / 100)
        elif action == "move":
            file.replace(place.with_suffix(file.suffix))
        elif action in ("copy", "link") and not place.with_suffix(file.suffix).exists():
            (shutil.copy if action == "copy" else os.link)(file, place.with_suffix(file.suffix))
        elif action == "convert" and not file.with_suffix(".flac").exists():
            convert(file)
        elif action == "delete":
            file.unlink()
        elif action == "move all":
            home = home.rename(tmp_path / str(step))
        files = sorted((home / "audio").rglob("*.*"))
        if files and (action == "predict" or rng.random() < 0.3):
            out = home / "found"
            assert predict(detector, [home / "audio"], out) == {}
            present = {round(soundfile.info(file).duration, 2) for file in files}
            seen |= present
            assert sorted(durations(out).values()) == sorted(seen)
            assert sorted(round(soundfile.info(path).duration, 2) for path in raven_paths(out)) == sorted(present)
            assert len([path for path in (out / "scores").rglob("*") if path.is_file()]) == len(seen)
            assert not (out / "updated").exists()
    assert len(seen) > 3


def test_rows_files_and_corrections_follow_a_recording_to_its_new_name(detector, tmp_path, monkeypatch):
    out, old = tmp_path / "found", bursts(tmp_path / "audio/0.wav", 0)
    predict(detector, [old.parent], out)
    add_line(out / "audacity/0.txt", "0\t1\tBy hand")
    old.rename(bursts(tmp_path / "audio/pond/first.wav", 1))
    monkeypatch.delattr(Scorer, "score_clips")
    predict(detector, [old.parent], out)
    assert durations(out) == {"pond/first.wav": 1}
    assert "By hand" in (out / "audacity/pond/first.txt").read_text()
    assert {row["Begin File"] for row in rows_of(out / "raven/pond/first.selections.txt")} == {"first.wav"}
    assert not list(out.glob("*/0.*"))


def test_a_reused_card_adds_to_the_earlier_ones_even_with_equal_sizes_and_dates(detector, tmp_path):
    for seed in range(3):
        os.utime(bursts(tmp_path / "card/0600.wav", seed), (1e9, 1e9))
        predict(detector, [tmp_path / "card"], tmp_path / "found")
    assert len(durations(tmp_path / "found")) == 3
    events = rows_of(tmp_path / "found/events.tsv")
    assert {row["site"] for row in events} == {"card"}
    latest = detector.events(tmp_path / "card/0600.wav")
    assert len(rows_of(tmp_path / "found/all.selections.txt")) == len(latest) < len(events)


def test_a_file_that_was_still_being_copied_replaces_its_beginning(detector, tmp_path):
    path = bursts(tmp_path / "audio/a.wav", 0, 4)
    whole = path.read_bytes()
    for content in (whole[:64_044], whole):
        path.write_bytes(content)
        predict(detector, [path.parent], tmp_path / "found")
    assert durations(tmp_path / "found") == {"a.wav": 4}
    assert len(rows_of(tmp_path / "found/raven/a.selections.txt")) == len(detector.events(path))


def test_what_a_person_has_changed_stays(detector, tmp_path):
    out = tmp_path / "found"
    predict(detector, [bursts(tmp_path / "audio/a.wav", 0).parent], out)
    names = ["all.selections.txt", "events.tsv", "audacity/a.txt", "raven/a.selections.txt"]
    for number in (1, 2):
        for name in names:
            add_line(out / name, "By hand")
        edited = {name: (out / name).read_bytes() for name in names}
        bursts(tmp_path / f"audio/{number}.wav", number)
        predict(detector, [tmp_path / "audio"], out, formats=["audacity", "raven", "plots"][: number + 1])
        ResultsFolder(out).set_least_confidences({"Siren": 2 - number})
        assert {name: (out / name).read_bytes() for name in names} == edited
        assert len(durations(out)) == len(raven_paths(out / ("updated/" * number))) == number + 1
        names.append("updated/all.selections.txt")


def test_shards_cover_files_that_arrive_between_their_starts(detector, tmp_path):
    for number in range(7):
        bursts(tmp_path / f"audio/b{number}.wav", number)
    done = []
    for number, shard in enumerate(["2/3", "3/3", "3/3", "1/3"]):
        bursts(tmp_path / f"audio/a{number}.wav", 10 + number)
        predict(detector, [tmp_path / "audio"], tmp_path / "found", shard=shard, scores=False)
        done.append(len(durations(tmp_path / "found")))
    assert done == [3, 5, 5, 11]


def test_raven_and_audacity_get_labels_unquoted_and_times_as_they_play_them(tmp_path):
    recording = Input(tmp_path / "a.wav", "a.wav", "a")
    entry = Entry(recording, [], 1, 160_000, [Event(0.01, 0.02, 'Bat "A"\tfeeding')], time_expansion=10)
    write_audacity(tmp_path / "a.txt", entry)
    write_raven(tmp_path / "b.txt", entry)
    assert (tmp_path / "a.txt").read_text() == '0.100000\t0.200000\tBat "A" feeding\n'
    assert (tmp_path / "b.txt").read_text().endswith('\t0.1\t0.2\t0.0\t8000.0\ta.wav\tBat "A" feeding\t1.0\n')


@pytest.mark.parametrize(("undoes", "seconds"), [(True, 2), (False, 4)])
def test_a_time_expanded_file_is_taken_as_the_model_was_trained(detector, tmp_path, undoes, seconds):
    path = bursts(tmp_path / "audio/a.wav", 0, 4)
    text = b"GUANO|Version: 1.0\nTE: 2\nTimestamp: 2024-06-01T21:00:00\n".ljust(100)
    content = path.read_bytes()[8:] + b"guan" + len(text).to_bytes(4, "little") + text
    path.write_bytes(b"RIFF" + len(content).to_bytes(4, "little") + content)
    predict(replace(detector, undoes_time_expansion=undoes), [path], tmp_path / "found")
    assert durations(tmp_path / "found") == {"a.wav": seconds}
    assert max(float(row["End Time (s)"]) for row in rows_of(tmp_path / "found/all.selections.txt")) == 4
    assert rows_of(tmp_path / "found/events.tsv")[0]["datetime"] == "2024-06-01T21:00:00.000"
    assert ResultsFolder(tmp_path / "found").results()[0].slowdown() == seconds / 2


def test_thresholds_are_raised_and_taken_back_without_the_audio(detector, tmp_path, pmam):
    out = tmp_path / "found"
    predict(detector, [bursts(tmp_path / "audio/a.wav", 2, 2).parent], out)
    before = rows_of(out / "events.tsv")
    (tmp_path / "audio/a.wav").unlink()
    pmam("threshold", out, "Siren=0.4")
    kept = [row for row in before if row["event_label"] != "Siren" or float(row["confidence"]) >= 0.4]
    assert rows_of(out / "events.tsv") == kept != before
    assert len((out / "audacity/a.txt").read_text().splitlines()) == len(kept)
    predict(detector, [bursts(tmp_path / "audio/b.wav", 1, 1.5).parent], out)
    assert min(float(row["confidence"]) for row in rows_of(out / "events.tsv") if row["event_label"] == "Siren") >= 0.4
    assert "Beep at 0.5" in pmam("threshold", out, "Beep=0.3", status=1)
    assert "Did you mean 'Siren'" in pmam("threshold", out, "Sirne=0.3", status=1)
    pmam("threshold", out, "0")
    assert rows_of(out / "events.tsv")[: len(before)] == before
    with pytest.raises(InputError, match="not a folder that `pmam predict`"):
        ResultsFolder(tmp_path / "audio")


@pytest.mark.parametrize("moved", [False, True])
def test_a_folder_of_format_1_goes_on(detector, tmp_path, moved):
    out, season = shutil.copytree(ROOT / "tests/stored/format-1/found", tmp_path / "found"), tmp_path / "season"
    for path in (out / "all.selections.txt", *out.glob(".progress/*.jsonl")):
        path.write_bytes(path.read_bytes().replace(b"ROOT", tmp_path.as_posix().encode()))
    for number, name in enumerate(["pond/a.wav", "pond/b.wav", "wood/a.wav"]):
        os.utime(bursts(season / name, number, 1 + number / 2), (1e9 + number, 1e9 + number))
    before = rows_of(out / "events.tsv")
    add_line(out / "audacity/pond/b.txt", "0\t1\tBy hand")
    if moved:
        (season / "wood/a.wav").rename(season / "renamed.wav")
        convert(season / "pond/a.wav")
        (season / "pond/a.wav").unlink()
    bursts(season / "zoo.wav", 9)
    predict(detector, [season], out, scores=False)
    assert durations(out) == {"pond/a.wav": 1, "pond/b.wav": 1.5, "wood/a.wav": 2, "zoo.wav": 1}
    assert all(old.items() < new.items() for old, new in zip(before, rows_of(out / "events.tsv"), strict=False))
    assert raven_paths(out) == set(season.rglob("*.*"))
    assert "By hand" in (out / "audacity/pond/b.txt").read_text()
    assert not (out / "updated/counts.tsv").exists()
    assert not (out / "updated/events.tsv").exists()


def test_a_class_that_a_sample_rate_cannot_hold_is_not_counted_as_zero(detector, tmp_path, caplog, pmam):
    bands = {"Siren": ClassBand(3500, 5000, 6000), "Engine": ClassBand(100, 900, 4500)}
    replace(detector, bands=bands).save(tmp_path / "model")
    full = bursts(tmp_path / "audio/north/20240512_050000.wav", 1)
    (tmp_path / "audio/south").mkdir()
    for minute in (1, 2):
        low = resample_poly(soundfile.read(bursts(tmp_path / "low.wav", minute + 1))[0], 1, 2)
        soundfile.write(tmp_path / f"audio/south/20240512_050{minute}00.wav", low, 8000)
    out = tmp_path / "found"
    predict(Detector.load(tmp_path / "model"), [tmp_path / "audio"], out)

    (warning,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "nothing above 4,000 Hz" in warning and "cannot be measured at it: Siren." in warning
    for table in ("counts.tsv", "counts_by_hour.tsv"):
        north, *south = rows_of(out / table)
        assert int(north["Siren"]) > 0
        assert {row["Siren"] for row in south} == {"NA"}
        assert all(row["Engine"].isdigit() for row in south)
    assert {row["site"] for row in rows_of(out / "events.tsv") if row["event_label"] == "Siren"} == {"north"}
    boxes = {
        (row["Begin File"] == full.name, row["Annotation"], float(row["Low Freq (Hz)"]), float(row["High Freq (Hz)"]))
        for row in rows_of(out / "all.selections.txt")
        if row["Annotation"] in bands
    }
    assert boxes == {(True, "Siren", 3500, 6000), (True, "Engine", 100, 4500), (False, "Engine", 100, 4000)}

    predict(Detector.load(tmp_path / "model"), [tmp_path / "audio/south"], tmp_path / "south")
    pmam("activity", tmp_path / "south")
    assert "Not measurable at these sample rates: Siren." in (tmp_path / "south/activity.html").read_text("utf-8")


def test_a_model_that_knows_only_its_whole_band_warns_of_a_low_sample_rate(caplog):
    detector = stored_detector()
    detector.events(np.zeros(16_000, np.float32), 16_000)
    assert not caplog.text
    detector.events(np.zeros(8000, np.float32), 8000)
    assert "The array holds nothing above 4,000 Hz, and the model reads up to 8,000 Hz" in caplog.text
