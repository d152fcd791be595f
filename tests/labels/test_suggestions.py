import shutil

import numpy as np
import pytest
import soundfile
import yaml

from pmam_plugin import InputError
from pmam_plugin.audio.finding import name_inputs
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.corpus.splits import kind_of
from pmam_plugin.labelling.output import Suggestion, write_suggestions
from pmam_plugin.labels.events import Event
from pmam_plugin.prepare.init import initialise

RAVEN = "suggestions.selections.txt"


@pytest.fixture
def audio(tmp_path):
    for number in range(20):
        path = tmp_path / "audio" / f"site{number % 2}" / f"{number // 2}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, np.random.default_rng(number).normal(0, 0.1, 9 * 4000), 4000)
    return tmp_path / "audio"


def suggested(audio, name, numbers, onset=3, label="Wren"):
    """A stretch of three seconds in each of those recordings, with one detection."""
    recordings = name_inputs([audio])
    detections = [Event(onset + 1, onset + 2, label, 0.6)]
    folder = audio.parent / name
    write_suggestions(
        folder, [Suggestion(recordings[n], onset, onset + 3, "", detections) for n in numbers], 4000, None
    )
    return folder


def edit(path, old="Unchecked", new="Annotated", count=-1):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, count))


def append(path, line):
    path.write_text(path.read_text() + line + "\n")


def timed(data):
    splits = load_corpus(data).splits.values()
    return {r.id: (r.events, r.unjudged) for split in splits for r in split.recordings if r.events is not None}


def roles(data):
    return {r.id: kind_of(name).role for name, split in load_corpus(data).splits.items() for r in split.recordings}


CHECKED = ((Event(4, 5, "Wren"),), ((0, 3), (6, 9)))


def test_suggestions_that_nobody_checked_are_no_labels(audio, tmp_path, caplog):
    folder = suggested(audio, "round", [0, 1, 12])
    assert timed(initialise(audio, [folder], tmp_path / "data")) == {}
    assert "3 stretches are still Unchecked" in caplog.text
    assert "passed over" not in caplog.text


@pytest.mark.parametrize("file", [RAVEN, "audacity/site1/2.txt"])
@pytest.mark.parametrize("moved", [False, True])
def test_only_the_stretches_called_annotated_count(audio, tmp_path, file, moved):
    labels = suggested(audio, "round", [12, 13])
    edit(labels / file, count=1)
    if moved:
        (tmp_path / "site1").mkdir()
        labels = shutil.copy(labels / file, tmp_path / "site1" / file.rpartition("/")[2])
    assert timed(initialise(audio, [labels], tmp_path / "data")) == {"site1/2": CHECKED}


def test_later_files_of_ravens_table_keep_their_own_times(audio, tmp_path):
    folder = suggested(audio, "round", [0, 5, 12])
    edit(folder / RAVEN)
    found = timed(initialise(audio, [folder], tmp_path / "data"))
    assert found == dict.fromkeys(["site0/0", "site0/5", "site1/2"], CHECKED)


def test_a_detection_that_was_corrected_in_one_program_does_not_come_back_from_the_other(audio, tmp_path, caplog):
    folder = suggested(audio, "round", [0])
    (folder / "audacity/site0/0.txt").write_text("3\t6\tannotated\n3.5\t3.8\tRobin\n")
    found = timed(initialise(audio, [folder], tmp_path / "data"))
    assert found["site0/0"][0] == (Event(3.5, 3.8, "Robin"),)
    assert "Unchecked" not in caplog.text

    edit(folder / RAVEN)
    with pytest.raises(InputError, match=r"different labels for 0\.wav from 3 s"):
        initialise(audio, [folder], tmp_path / "data")


@pytest.mark.parametrize("content", ["", "4\t5\tWren (suggested)\n"])
def test_deleting_a_stretch_does_not_make_its_recording_count_as_gone_through(audio, tmp_path, content):
    folder = suggested(audio, "round", [0])
    (folder / "audacity/site0/0.txt").write_text(content)
    assert timed(initialise(audio, [folder], tmp_path / "data")) == {}


def test_a_label_in_a_stretch_that_was_not_renamed_is_an_error(audio, tmp_path):
    folder = suggested(audio, "round", [0])
    append(folder / "audacity/site0/0.txt", "3.5\t3.8\tRobin")
    with pytest.raises(InputError, match=r"0\.txt, line 3: 'Robin' is in no stretch called Annotated"):
        initialise(audio, [folder], tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_a_recording_that_was_gone_through_stays_so(audio, tmp_path):
    (tmp_path / "all.csv").write_text("filename,onset,offset,label\nsite0/0.wav,0,1,Wren\n")
    folder = suggested(audio, "round", [0])
    edit(folder / RAVEN)
    found = timed(initialise(audio, [tmp_path / "all.csv", folder], tmp_path / "data"))
    assert found == {"site0/0": ((Event(0, 1, "Wren"), Event(4, 5, "Wren")), ())}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("starts_with_labels", [False, True])
def test_no_round_moves_a_recording_in_the_same_folder_or_a_new_one(audio, tmp_path, seed, starts_with_labels):
    rng = np.random.default_rng(seed)
    labels = []
    if starts_with_labels:
        rows = [f"site0/{number}.wav,0,1,Wren" for number in range(8)]
        (tmp_path / "first.csv").write_text("\n".join(["filename,onset,offset,label", *rows]))
        labels.append(tmp_path / "first.csv")
    before = roles(initialise(audio, labels, tmp_path / "data", seed=seed))
    for number, label in enumerate(["Wren", "Robin", "Wren"]):
        labels.append(suggested(audio, f"round{number}", rng.permutation(20)[:12], 3 * number, label))
        edit(labels[-1] / RAVEN)
        after = roles(initialise(audio, labels, tmp_path / "data", seed=seed))
        assert before.items() <= after.items()
        assert roles(initialise(audio, labels, tmp_path / f"new{number}", seed=seed)) == after
        before = after
    assert set(before.values()) == {"training", "validation", "test"}


def test_ordinary_labels_keep_the_splits_too_and_what_was_edited_is_not_lost(audio, tmp_path):
    table = tmp_path / "labels.csv"
    table.write_text("filename,onset,offset,label\n" + "".join(f"site0/{n}.wav,0,1,Wren\n" for n in range(8)))
    data = initialise(audio, [table], tmp_path / "data")
    before = roles(data)
    append(data, "  audio_max_len: 2  # mine")
    append(table, "\n".join(f"site1/{n}.wav,0,1,Wren" for n in range(10)) + "\nsite0/8.wav,,,\nsite0/9.wav,,,")
    initialise(audio, [table], tmp_path / "data", seed=5)
    assert roles(data) == before
    assert yaml.safe_load(data.read_text())["data"]["audio_max_len"] == 2
    assert not (tmp_path / "data/unlabeled.tsv").exists()
    (copy,) = tmp_path.glob("data/earlier/*/data.yaml")
    assert "# mine" in copy.read_text()


def test_a_class_that_only_a_held_out_recording_has_is_unknown(audio, tmp_path):
    table = tmp_path / "labels.csv"
    table.write_text("filename,onset,offset,label\n" + "".join(f"site0/{n}.wav,0,1,Wren\n" for n in range(8)))
    data = initialise(audio, [table], tmp_path / "data")
    tested = next(name for name, role in roles(data).items() if role == "test")
    append(table, f"{tested}.wav,2,3,Owl")
    assert timed(initialise(audio, [table], tmp_path / "data"))[tested] == ((Event(0, 1, "Wren"),), ((2, 3),))


def test_leaving_off_an_earlier_round_is_an_error(audio, tmp_path):
    first, second = (suggested(audio, f"round{onset}", [0, 1], onset) for onset in (0, 3))
    edit(first / RAVEN)
    edit(second / RAVEN)
    before = timed(initialise(audio, [first], tmp_path / "data"))
    with pytest.raises(InputError, match=r"has labels for 0\.wav, 1\.wav that the given files lack"):
        initialise(audio, [second], tmp_path / "data")
    assert timed(tmp_path / "data/data.yaml") == before


def test_the_folder_of_other_recordings_is_not_updated(audio, tmp_path):
    initialise(audio, [], tmp_path / "data")
    with pytest.raises(InputError, match="Choose a new folder"):
        initialise(audio / "site0", [], tmp_path / "data")


def test_a_recording_that_was_damaged_since_the_last_round_is_noticed(audio, tmp_path, caplog):
    before = roles(initialise(audio, [], tmp_path / "data", validation=0, test=0))
    soundfile.write(audio / "site0/3.wav", np.full(4000, np.nan), 4000, "FLOAT")
    assert before.keys() - roles(initialise(audio, [], tmp_path / "data")).keys() == {"site0/3"}
    assert "3.wav" in caplog.text
