"""A project through a season of moved files and changed minds."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import yaml
from labels.rounds import CHECKED, RAVEN, append, edit, record, roles, suggested, timed, two_sites

from pmam_plugin import InputError
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.labelling.existing_labels import ExistingLabels
from pmam_plugin.labels.events import Event
from pmam_plugin.labels.formats import Layout
from pmam_plugin.prepare.init import initialise

STORED = Path(__file__).parents[1] / "stored/format-1/project"
WREN = Event(0, 1, "Wren")


def table(path, rows):
    path.write_text("filename,onset,offset,label\n" + "".join(f"{row}\n" for row in rows))
    return path


def checked(*arguments, **options):
    folder = suggested(*arguments, **options)
    edit(folder / RAVEN)
    return folder


@pytest.fixture
def audio(tmp_path):
    return two_sites(tmp_path)


@pytest.fixture
def wrens(tmp_path):
    return table(tmp_path / "labels.csv", [f"site0/{number}.wav,0,1,Wren" for number in range(8)])


def test_a_new_round_alone_is_enough_and_no_option_is_forgotten(audio, tmp_path, pmam):
    for number in range(20):
        record(audio / f"site{number % 5 + 2}/{number}.wav", 100 + number)
    labels = table(tmp_path / "labels.csv", [f"site{site + 2}/{site}.wav,0,1,tsip" for site in range(5)])
    pmam("init", audio, labels, "--out", tmp_path / "data", "--group", "^[^/]+", "--merge", "Wren=tsip")
    before = roles(tmp_path / "data/data.yaml")
    (tested,) = (name for name, role in before.items() if role == "test")
    (audio / tested).parent.rename(audio / "renamed")
    record(audio / "renamed/new.wav", 200)
    record((audio / tested).with_name("newer.wav"), 201)
    pmam("init", checked(audio, "round", [7], label="tsip"), "--out", tmp_path / "data")
    after = roles(tmp_path / "data/data.yaml")
    assert {name: role for name, role in after.items() if before.get(name) != role} == {"renamed" + tested[5:]: "test"}
    found = timed(tmp_path / "data/data.yaml")
    assert sorted(events for events, _ in found.values()) == [(WREN,)] * 5 + [CHECKED[0]]


def test_labels_outlast_their_files_until_they_are_forgotten(audio, tmp_path, wrens, caplog):
    first = checked(audio, "first", [9])
    before = timed(initialise(audio, [wrens, first], tmp_path / "data"))
    moved = first.rename(tmp_path / "moved")
    wrens.unlink()
    assert timed(initialise(None, [], tmp_path / "data")) == before
    assert "are kept" in caplog.text
    edit(moved / RAVEN, "Wren", "Robin")
    data = initialise(None, [moved], tmp_path / "data", forget=[wrens])
    assert timed(data) == {"site0/9": ((Event(4, 5, "Robin"),), CHECKED[1])}


def test_a_stretch_that_is_gone_from_its_file_is_kept_while_the_others_are_corrected(audio, tmp_path):
    rows = ["0,2,Annotated", "0,1,Wren", "3,6,Annotated", "4,5,Wren", "7,8,Wren"]
    labels = table(tmp_path / "l.csv", [f"site0/0.wav,{row}" for row in rows])
    initialise(audio, [labels], tmp_path / "data")
    table(labels, ["site0/0.wav,3,6,Annotated", "site0/0.wav,4,4.5,Wren"])
    events = (WREN, Event(4, 4.5, "Wren"), Event(7, 8, "Wren"))
    assert timed(initialise(None, [], tmp_path / "data")) == {"site0/0": (events, ((2, 3), (6, 9)))}


def test_a_class_that_comes_later_is_not_absent_in_earlier_labels(audio, tmp_path, wrens, caplog):
    (tmp_path / "tags.csv").write_text("file,tags\nsite1/0.wav,Wren\n")
    first = checked(audio, "first", [8])
    initialise(audio, [wrens, tmp_path / "tags.csv", first], tmp_path / "data", validation=0, test=0)
    later = [first.rename(tmp_path / "moved"), checked(audio, "second", [9], label="Owl")]

    def judged(data):
        return {r.id: (r.unjudged, r.judged_for) for r in load_corpus(data).recordings_with_role("training")}

    found = judged(initialise(audio, later, tmp_path / "data"))
    assert found["site0/0"] == found["site1/0"] == (((0, 9),), (Event(0, 9, "Wren"),))
    assert found["site0/8"] == (((0, 9),), (Event(3, 6, "Wren"),))
    assert found["site0/9"] == (CHECKED[1], ())
    assert "do not count as absent there: Owl" in caplog.text
    assert judged(initialise(audio, [], tmp_path / "data", looked_for=["owl"]))["site0/0"] == ((), ())


def test_files_of_one_class_each_say_nothing_of_the_others(audio, tmp_path):
    for name, recordings in {"Kick": "01", "Snare": "1"}.items():
        (tmp_path / name / "site0").mkdir(parents=True)
        for number in recordings:
            (tmp_path / name / f"site0/{number}.txt").write_text("1.5\n8.99\n")
        options = {"layout": Layout(label=name), "point_seconds": 0.5, "validation": 0, "test": 0}
        data = initialise(audio, [tmp_path / name], tmp_path / "data", **options)
    kicks, both = load_corpus(data).splits["strong"].recordings
    assert (kicks.events, kicks.judged_for) == ((Event(1.5, 2, "Kick"), Event(8.99, 9, "Kick")), (Event(0, 9, "Kick"),))
    assert (len(both.events), both.unjudged) == (4, ())


def test_points_are_events_in_every_split_and_letter_case_can_matter(audio, tmp_path, caplog):
    labels = table(tmp_path / "l.csv", [f"site0/{n}.wav,{t},{t},{name}" for n in range(8) for t, name in ("1a", "2A")])
    merged = load_corpus(initialise(audio, [labels], tmp_path / "data", point_seconds=0.1))
    assert [merged.splits[name].classes for name in ("strong", "synth_val", "test")] == [{"a"}] * 3
    assert "we read 'A' as 'a'" in caplog.text
    apart = load_corpus(initialise(audio, [], tmp_path / "data", keep_case=True))
    assert [apart.splits[name].classes for name in ("strong", "synth_val", "test")] == [{"a", "A"}] * 3
    assert load_corpus(tmp_path / "data/data.yaml", apart.classes, ["test"]).splits["test"].classes == {"a", "A"}


def test_one_long_recording_is_shared_out_in_stretches(tmp_path):
    record(tmp_path / "audio/night.wav", 0, seconds=200)
    labels = table(tmp_path / "l.csv", [f"night.wav,{onset},{onset + 1},Owl" for onset in range(0, 200, 2)])
    corpus = load_corpus(initialise(tmp_path / "audio", [labels], tmp_path / "data"))
    counts = {name: split.label_counts["Owl"] for name, split in corpus.splits.items()}
    assert sum(counts.values()) == 100
    assert counts == pytest.approx({"strong": 70, "synth_val": 15, "test": 15}, abs=3)
    whole = soundfile.read(tmp_path / "audio/night.wav")[0]
    for part in (part for split in corpus.splits.values() for part in split.recordings):
        start = float(part.id.rpartition("_")[2][:-1])
        np.testing.assert_array_equal(soundfile.read(part.path)[0][:99], whole[round(start * 4000) :][:99])
        assert all((start + event.onset) % 2 == 0 for event in part.events)
    before = roles(tmp_path / "data/data.yaml")
    assert roles(initialise(None, [], tmp_path / "data", seed=3)) == before
    assert ExistingLabels.read(tmp_path / "data/data.yaml").annotated(tmp_path / "audio/night.wav") == [(0, np.inf)]


def test_a_reused_name_does_not_get_the_labels_unless_the_file_was_only_edited(audio, tmp_path, wrens, caplog):
    before = timed(initialise(audio, [wrens], tmp_path / "data", validation=0, test=0))
    record(audio / "site0/0.wav", 99)
    assert load_corpus(tmp_path / "data/data.yaml").splits["strong"].missing == ("site0/0.wav",)
    edit(wrens, "site0/0.wav,0,1", "site0/0.wav,0,1.0")
    with pytest.raises(InputError, match="have changed, and so has that name's recording"):
        initialise(audio, [], tmp_path / "data")
    edit(wrens, "1.0", "1")
    assert before.keys() - timed(initialise(audio, [], tmp_path / "data")).keys() == {"site0/0"}
    assert "pass --edited" in caplog.text
    assert timed(initialise(audio, [], tmp_path / "data", edited=True)) == before


def test_what_someone_changed_in_the_data_folder_is_not_overwritten(audio, tmp_path, wrens):
    data = initialise(audio, [wrens], tmp_path / "data")
    before = roles(data)
    append(data, "  audio_max_len: 2  # mine")
    append(wrens, "\n".join(f"site1/{n}.wav,0,1,Wren" for n in range(10)) + "\nsite0/8.wav,,,\nsite0/9.wav,,,")
    assert roles(initialise(audio, [wrens], tmp_path / "data", seed=5)) == before
    assert yaml.safe_load(data.read_text())["data"]["audio_max_len"] == 2
    assert not (tmp_path / "data/unlabeled.tsv").exists()
    (copy,) = tmp_path.glob("data/earlier/*/*")
    assert "# mine" in copy.read_text()
    edit(tmp_path / "data/test.tsv", "Wren", "Robin")
    with pytest.raises(InputError, match=r"test\.tsv: was changed by hand"):
        initialise(audio, [], tmp_path / "data")


def test_a_class_that_only_a_held_out_recording_has_is_unknown(audio, tmp_path, wrens):
    data = initialise(audio, [wrens], tmp_path / "data")
    tested = next(name for name, role in roles(data).items() if role == "test")
    append(wrens, f"{tested}.wav,2,3,Owl")
    assert timed(initialise(audio, [wrens], tmp_path / "data"))[tested] == ((WREN,), ((2, 3),))


def test_recordings_are_not_left_behind_in_the_earlier_folder(audio, tmp_path):
    initialise(audio, [], tmp_path / "data")
    with pytest.raises(InputError, match="lacks recordings of this project"):
        initialise(audio / "site0", [], tmp_path / "data")


def test_a_recording_that_was_damaged_since_the_last_round_is_noticed(audio, tmp_path, caplog):
    before = roles(initialise(audio, [], tmp_path / "data", validation=0, test=0))
    soundfile.write(audio / "site0/3.wav", np.full(4000, np.nan), 4000, "FLOAT")
    assert before.keys() - roles(initialise(audio, [], tmp_path / "data")).keys() == {"site0/3"}
    assert "3.wav" in caplog.text


@pytest.mark.parametrize("given_again", [[], ["labels.csv", "tags.csv", "round1"]])
def test_a_data_folder_and_suggestions_with_no_record_go_on(tmp_path, given_again):
    """Release 0.2.0 wrote them, with --group, for these recordings. The first round is in the tables."""
    for number in range(18):
        record(tmp_path / f"audio/site{number // 3}/{number % 3}.wav", number)
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True, copy_function=shutil.copy)
    data = tmp_path / "data/data.yaml"
    data.touch()
    before, labels = roles(data), timed(data)
    tags = load_corpus(data).splits["weak"].recordings[0].tags
    initialise(None, [tmp_path / name for name in given_again], tmp_path / "data")
    assert (roles(data), timed(data)) == (before, labels)
    assert load_corpus(data).splits["weak"].recordings[0].tags == tags

    edit(tmp_path / "round2" / RAVEN, count=2)
    after = timed(initialise(None, [tmp_path / "round2"], tmp_path / "data", group="^[^/]+"))
    assert after["site0/1"] == ((Event(0, 3, "Engine"), Event(0, 3, "Siren")), ((3, 9),))
    assert before.items() <= roles(data).items()
    (tmp_path / "audio/site0/1.wav").rename(tmp_path / "audio/renamed.wav")
    assert timed(initialise(None, [], tmp_path / "data"))["renamed"] == after["site0/1"]
