import shutil

import numpy as np
import pytest
from audio.test_decoding import with_guano
from labels.rounds import CHECKED, RAVEN, append, edit, roles, suggested, timed, two_sites

from pmam_plugin import InputError
from pmam_plugin.audio.finding import name_inputs
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.labelling.output import Suggestion, write_suggestions
from pmam_plugin.labels.events import Event
from pmam_plugin.prepare.init import initialise


@pytest.fixture
def audio(tmp_path):
    return two_sites(tmp_path)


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
    with pytest.raises(InputError, match=r"0\.txt, line 2: has Robin from 3\.5 s"):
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


@pytest.mark.parametrize("seed", range(2))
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


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("3\t5\tAnnotated", r"line 1: the stretch from 3 to 5 s .* has moved; the nearest .* from 3 to 6 s"),
        ("1.1\t4.1\tAnnotated", "line 1: .* has moved"),
        ("3\t6\tAnotated", "line 1: 'Anotated' is in no stretch called Annotated"),
        ("3\t6\tAnnotated\n3\t6\tUncheked", "line 2: 'Uncheked' would be taken for a class"),
    ],
)
def test_what_comes_back_is_compared_with_what_was_suggested(audio, tmp_path, rows, message):
    folder = suggested(audio, "round", [0])
    (folder / "listen.html").unlink()
    (folder / "audacity/site0/0.txt").write_text(rows)
    with pytest.raises(InputError, match=message):
        initialise(audio, [folder], tmp_path / "data")


def test_a_stretch_that_a_cut_has_moved_onto_another_is_known_by_its_detections(audio, tmp_path):
    recording = name_inputs([audio])[0]
    stretches = [Suggestion(recording, 0, 3, "", []), Suggestion(recording, 3, 6, "", [Event(4, 5, "Wren")])]
    write_suggestions(tmp_path / "round", stretches, 4000, None)
    (tmp_path / "round/audacity/site0/0.txt").write_text("0\t3\tAnnotated\n1\t2\tWren (suggested)\n")
    with pytest.raises(InputError, match="its detections are those of the stretch from 3 s"):
        initialise(audio, [tmp_path / "round"], tmp_path / "data")


def test_a_detection_may_be_dragged_past_its_stretch_and_lose_part_of_its_mark(audio, tmp_path, caplog):
    folder = suggested(audio, "round", [0])
    (folder / "audacity/site0/0.txt").write_text("3\t6\tAnnotated\n5.6\t8\tWren(suggested)\n")
    (folder / "audacity/site0/0.txt~").write_text("3\t6\tUnchecked\n")
    assert timed(initialise(audio, [folder], tmp_path / "data"))["site0/0"][0] == (Event(5.6, 8, "Wren"),)
    assert "passed over" not in caplog.text


@pytest.mark.parametrize(("species", "expected"), [(["", "Robin"], "Robin"), (["Annotated", ""], "Wren")])
def test_a_column_of_species_may_be_added_in_raven(audio, tmp_path, species, expected):
    table = suggested(audio, "round", [0]) / "raven/site0/0.selections.txt"
    lines = table.read_text().replace("Unchecked", "Unchecked" if species[0] else "Annotated").splitlines()
    table.write_text("\n".join(map("\t".join, zip(lines, ["Species", *species], strict=True))))
    assert timed(initialise(audio, [tmp_path / "round"], tmp_path / "data")) == {
        "site0/0": ((Event(4, 5, expected),), CHECKED[1])
    }


def test_two_people_who_disagree_are_refused_by_row(audio, tmp_path):
    first = suggested(audio, "anna", [0])
    edit(first / RAVEN)
    second = shutil.copytree(first, tmp_path / "ben")
    assert timed(initialise(audio, [first, second], tmp_path / "data")) == {"site0/0": CHECKED}
    edit(second / RAVEN, "Wren", "Robin")
    with pytest.raises(InputError, match=r"anna.*line 3: has Wren from 4 s .*ben.* does not"):
        initialise(audio, [], tmp_path / "data")


def test_an_empty_export_does_not_mean_no_events(audio, tmp_path):
    folder = suggested(audio, "round", [0])
    initialise(audio, [folder], tmp_path / "data")
    (tmp_path / "site0").mkdir()
    (tmp_path / "site0/0.txt").touch()
    with pytest.raises(InputError, match="is empty, but had labels or suggestions"):
        initialise(audio, [tmp_path / "site0/0.txt"], tmp_path / "data")


def test_time_expanded_recordings_are_labelled_as_they_play(audio, tmp_path):
    with_guano(audio / "site0/0.wav", "TE: 10")
    write_suggestions(tmp_path / "round", [Suggestion(name_inputs([audio])[0], 0.3, 0.6, "")], 40_000, None)
    (tmp_path / "round/audacity/site0/0.txt").write_text("3\t6\tAnnotated\n4\t5\tBat\n")
    assert "3.0\t6.0" in (tmp_path / "round" / RAVEN).read_text()
    data = initialise(audio, [tmp_path / "round"], tmp_path / "data")
    assert timed(data)["site0/0"][0] == (Event(0.4, 0.5, "Bat"),)
    edit(data, "  project: project.json\n", "")
    with pytest.raises(InputError, match="play 10 times slower than life"):
        load_corpus(data)
    (tmp_path / "data/project.json").unlink()  # and so an older folder, whose times are as the recording plays
    edit(tmp_path / "data/strong.tsv", "0.4\t0.5", "4.5\t5")
    assert timed(initialise(None, [], tmp_path / "data"))["site0/0"][0] == (Event(0.45, 0.5, "Bat"),)
