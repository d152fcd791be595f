import numpy as np
import pytest
import soundfile
from conftest import write_tone

from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.corpus.summary import check_corpus
from pmam_plugin.errors import InputError
from pmam_plugin.labels.events import Event

HEADER = "filename\tonset\toffset\tevent_label\n"


def strong_corpus(folder, rows, names="a", extra=""):
    for number, name in enumerate(names):
        write_tone(folder / "audio" / f"{name}.wav", pitch=500 + 100 * number)
    (folder / "strong.tsv").write_text(HEADER + rows)
    (folder / "data.yaml").write_text(f"data: {{strong_folder: audio, strong_tsv: strong.tsv{extra}}}")
    return folder / "data.yaml"


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: 44 + 32_000])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.wav\t0\t3\tDog\n", "ends at 3 s, but the recording lasts 2.00 s"),
        ("a.wav\t2000\t3000\tAnnotated\n", "Annotated from 2000 s"),
        ("a.wav\t0\t1\tDog\nb.wav\t0\t1\tDog\nc.wav\t0\t1\tDog\n", "2 of its 3 clips are not in"),
        ("a.wav\t0\t1\tDog\nA.wav\t0\t1\tDog\n", "calls one file both"),
    ],
)
def test_labels_that_do_not_fit_the_audio_are_refused(tmp_path, rows, message):
    with pytest.raises(InputError, match=rf"strong\.tsv.*{message}"):
        load_corpus(strong_corpus(tmp_path, rows))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (", wek_tsv: w.tsv", "Did you mean 'weak_tsv'"),
        (", weak_tsv: w.tsv", "no weak_folder"),
        (", unlabeled_folder: nowhere", "unlabeled audio is not in"),
        (", test_folder: audio, test_tsv: strong.tsv", "in both strong and test"),
        (", test_folder: audio, test_tsv: other.tsv", "unknown class 'Dgo'. Did you mean 'Dog'"),
        (", audio_max_len: .inf", "audio_max_len cannot take inf"),
        (", audio_max_len: 0.01", "audio_max_len cannot take 0.01"),
        (", channel: 2", r"a\.wav: has no channel 2"),
        (", only_classes: [Dog, Cat]", "no label has the wanted class 'Cat'"),
        (", merge_classes: {Pet: [Dogg]}", "no label 'Dogg' to merge into 'Pet'. Did you mean 'Dog'"),
        (", columns: {begin: x}", "the columns are filename, onset"),
    ],
)
def test_a_bad_data_block_is_explained(tmp_path, extra, message):
    (tmp_path / "other.tsv").write_text(HEADER + "a.wav\t0\t1\tDgo\n")
    with pytest.raises(InputError, match=message):
        load_corpus(strong_corpus(tmp_path, "a.wav\t0\t1\tDog\n", extra=extra))


def test_check_names_every_bad_file_and_row_in_one_pass(tmp_path):
    rows = "a.wav\t0\t1\tDog\nb.wav\t0\t1\tDog\nc.wav\t0\t1.9\tDog\nd.wav\tx\t1\tDog\nd.wav\t0\t7\tDog\n"
    data = strong_corpus(tmp_path, rows, "abcd", ", weak_folder: audio, weak_tsv: absent.tsv")
    soundfile.write(tmp_path / "audio/a.wav", np.full(32_000, np.nan), 16_000, "FLOAT")
    (tmp_path / "audio/b.wav").write_text("not audio")
    cut_in_half(tmp_path / "audio/c.wav")
    with pytest.raises(InputError, match="6 faults") as raised:
        check_corpus(data)
    for cause in (
        "a.wav: holds samples that are NaN",
        "b.wav: damaged",
        "cut off after 1.00 s",
        "line 5",
        "at 7 s",
        "absent",
    ):
        assert cause in str(raised.value)


def test_a_cut_off_file_is_used_if_its_labels_fit(tmp_path):
    data = strong_corpus(tmp_path, "a.wav\t0\t0.9\tDog\n", extra=", strong_dur: durations.tsv")
    (tmp_path / "durations.tsv").write_text("filename\tduration\na.wav\t10\n")
    cut_in_half(tmp_path / "audio/a.wav")
    split = load_corpus(data).splits["strong"]
    assert (split.recordings[0].duration, split.durations) == (1, {})
    assert "1 files are cut off, and what survives is used: a.wav" in check_corpus(data)


def test_missing_clips_are_listed_overlaps_merged_and_empty_clips_kept(tmp_path):
    rows = "a.wav\t0.2\t0.6\tDog\na.wav\t0.2\t1\tDog\na.wav\t1\t1.5\tDog\nb.wav\t\t\t\ngone.wav\t0\t1\tDog\n"
    split = load_corpus(strong_corpus(tmp_path, rows, "ab")).splits["strong"]
    assert [recording.events for recording in split.recordings] == [(Event(0.2, 1.5, "Dog"),), ()]
    assert (split.missing, split.merged_events, split.listed) == (("gone.wav",), 2, 3)


def test_the_original_folder_wins_and_gives_its_own_sample_rate(tmp_path):
    write_tone(tmp_path / "original" / "a.wav", rate=44_100)
    corpus = load_corpus(strong_corpus(tmp_path, "a.wav\t0\t1\tDog\n", extra=", strong_folder_44k: original"))
    assert corpus.splits["strong"].recordings[0].sample_rate == 44_100


@pytest.mark.parametrize(("extra", "expected"), [("", (10, False)), (", audio_max_len: 0.05", (0.05, True))])
def test_the_clip_length_says_whether_it_was_given(tmp_path, extra, expected):
    corpus = load_corpus(strong_corpus(tmp_path, "a.wav\t0\t1\tDog\n", extra=extra))
    assert (corpus.clip_seconds, corpus.clip_seconds_given) == expected


def test_stretches_unknown_sounds_and_chosen_classes(tmp_path, caplog):
    rows = (
        "a.wav\t0.25\t1.5\tAnnotated\na.wav\t1\t1.25\tunknown\na.wav\t0.3\t0.5\tBark\na.wav\t0.4\t0.75\tgrowl\n"
        "b.wav\t0\t1\tCar\nc.wav\t1\t1\tBark\nc.wav\t0\t0.5\t?\n"
    )
    extra = (
        ", only_classes: [Dog], merge_classes: {Dog: [Bark, Growl], Unknown: ['?']}, weak_folder: w, weak_tsv: w.tsv"
    )
    write_tone(tmp_path / "w/d.wav")
    (tmp_path / "w.tsv").write_text("filename\tevent_labels\nd.wav\tBark,Car,Unknown\n")
    corpus = load_corpus(strong_corpus(tmp_path, rows, "abc", extra))
    assert corpus.classes == ("Dog",)
    assert [(recording.events, recording.unjudged) for recording in corpus.splits["strong"].recordings] == [
        ((Event(0.3, 0.75, "Dog"),), ((0, 0.25), (1, 1.25), (1.5, 2))),
        ((), ()),
        ((), ((0, 0.5), (0.75, 1.25))),
    ]
    assert "1 events have no length" in caplog.text
    (tagged,) = corpus.splits["weak"].recordings
    assert (tagged.tags, tagged.unjudged) == (("Dog",), ((0, 2),))


@pytest.mark.parametrize("listing", ["B\nelsewhere.wav\n", "filename\tnote\nb.wav\tbroken\n"])
def test_listed_clips_are_excluded_from_training_but_stay_in_every_test_set(tmp_path, listing):
    extra = ", exclude: list.txt, test_public_folder: public, test_public_tsv: public.tsv"
    data = strong_corpus(tmp_path, "a.wav\t0\t1\tDog\nb.wav\t0\t1\tDog\n", "ab", extra)
    (tmp_path / "list.txt").write_text(listing)
    (tmp_path / "audio/b.wav").write_text("not audio")
    write_tone(tmp_path / "public/b.wav")
    (tmp_path / "public.tsv").write_text(HEADER + "b.wav\t0\t1\tDog\n")
    corpus = load_corpus(data)
    assert {name: [r.id for r in split.recordings] for name, split in corpus.splits.items()} == {
        "strong": ["a"],
        "test_public": ["b"],
    }
    assert corpus.splits["strong"].excluded == ("b.wav",)
    assert corpus.with_role("test") == list(load_corpus(data, only=["test"]).splits) == ["test_public"]
