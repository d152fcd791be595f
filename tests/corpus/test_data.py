import os
from collections import Counter

import numpy as np
import pytest
import soundfile
from conftest import clips_of, shared, write_tone

from pmam_plugin.audio.cache import cached_audio
from pmam_plugin.corpus.labels import ClassNames, Event, read_durations, read_strong, read_weak, write_strong
from pmam_plugin.corpus.reading import load_corpus
from pmam_plugin.corpus.summary import check_corpus
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.errors import InputError

HEADER = "filename\tonset\toffset\tevent_label\n"


def strong_corpus(folder, rows, files=None, extra=""):
    for name, seconds in (files or {"a.wav": 2}).items():
        write_tone(folder / "audio" / name, seconds)
    (folder / "strong.tsv").write_text(HEADER + rows)
    (folder / "data.yaml").write_text(
        f"data: {{strong_folder: audio, strong_tsv: strong.tsv, audio_max_len: 2{extra}}}"
    )
    return folder / "data.yaml"


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.wav", 8000, 1), ("a.flac", 44_100, 2), ("a.ogg", 48_000, 1), ("a.mp3", 44_100, 2)],
)
def test_every_files_own_rate_is_converted(tmp_path, name, rate, channels):
    audio = cached_audio(write_tone(tmp_path / name, 2, rate, 1000, channels), 32_000, tmp_path / "cache")
    assert audio.samples == 64_000
    samples = audio.read(0, 64_000)
    assert np.abs(np.fft.rfft(samples)).argmax() == 2000  # 1 kHz in bins of 0.5 Hz
    assert samples.std() == pytest.approx(0.5 / np.sqrt(2), rel=0.06)


def test_the_cache_converts_once_and_notices_a_change_of_equal_size_and_date(tmp_path):
    path = write_tone(tmp_path / "a.wav")
    first = cached_audio(path, 16_000, tmp_path / "cache")
    written = first.file.stat()
    assert cached_audio(path, 16_000, tmp_path / "cache") == first
    assert first.file.stat().st_ino == written.st_ino
    before = path.stat()
    write_tone(path, pitch=500)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached_audio(path, 16_000, tmp_path / "cache").digest != first.digest


def test_a_damaged_cache_entry_is_made_again(tmp_path):
    path = write_tone(tmp_path / "a.wav")
    entry = cached_audio(path, 16_000, tmp_path)
    entry.file.write_bytes(entry.file.read_bytes()[:500])
    assert len(cached_audio(path, 16_000, tmp_path).read(0, 10**6)) == 32_000


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.aiff", "a.ogg"])
def test_truncated_audio_is_refused(tmp_path, name):
    path = tmp_path / name
    soundfile.write(path, np.random.default_rng(0).uniform(-0.5, 0.5, 160_000), 16_000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=name):
        cached_audio(path, 16_000, tmp_path)


def test_check_finds_samples_that_are_not_finite(tmp_path):
    data = strong_corpus(tmp_path, "a.wav\t0\t1\tDog\n")
    soundfile.write(tmp_path / "audio" / "a.wav", np.full(32_000, np.nan), 16_000, "FLOAT")
    with pytest.raises(InputError, match=r"a\.wav.*NaN"):
        check_corpus(data)


@pytest.mark.parametrize(
    "text",
    [
        "\ufefffilename,onset,offset,event_label\r\né.wav,0.5,1.25,Dog\r\n\r\nb.wav,,,\r\n",
        "My labels\n\n Event Label ;Filename;notes;ONSET;Offset\n dog ;é.wav;x;0,5;1,25\n;;;;\n;b.wav;;;\n",
        ',event_label,onset,offset,filename\n0,"Dog","0,5",1.25,é.wav\n1,,,,b.wav',
        HEADER + "é.wav\t0.5\t1.25\tDOG\nb.wav\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "t").write_bytes(text.encode())
    assert read_strong(tmp_path / "t", ClassNames(["Dog"])) == {"é.wav": [Event(0.5, 1.25, "Dog")], "b.wav": []}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.wav\t1\t0.5\tDog\n", "line 2: the offset, 0.5 s, is not after"),
        ("a.wav\t-1\t0.5\tDog\n", "line 2: the onset"),
        ("a.wav\t0\t1\tDog\na.wav\tnan\t1\tDog\n", "line 3: onset is 'nan'"),
        ("a.wav\t0\t1\t\n", "no class"),
        ("a.wav\t0\t1\tDog\\Cat\n", "has a backslash"),
        ("a.wav\t0\t1\tDog\t7\n", "more cells"),
        ("a.wav\t0\t3\tDog\n", "ends at 3 s, but the recording lasts 2.00 s"),
        ("../a.wav\t0\t1\tDog\n", "inside the split's audio folder"),
        ("a.wav\t0\t1\tDog\nb.wav\t0\t1\tDog\nc.wav\t0\t1\tDog\n", "2 of its 3 clips are not in"),
    ],
)
def test_bad_labels_name_the_file_and_the_cause(tmp_path, rows, message):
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
    ],
)
def test_a_bad_data_block_is_explained(tmp_path, extra, message):
    (tmp_path / "other.tsv").write_text(HEADER + "a.wav\t0\t1\tDgo\n")
    with pytest.raises(InputError, match=message):
        load_corpus(strong_corpus(tmp_path, "a.wav\t0\t1\tDog\n", extra=extra))


def test_missing_clips_are_listed_overlaps_merged_and_empty_clips_kept(tmp_path):
    rows = "a.wav\t0.2\t0.6\tDog\na.wav\t0.2\t1\tDog\na.wav\t1\t1.5\tDog\nb.wav\t\t\t\ngone.wav\t0\t1\tDog\n"
    split = load_corpus(strong_corpus(tmp_path, rows, {"a.wav": 2, "b.wav": 2})).splits["strong"]
    assert [r.events for r in split.recordings] == [(Event(0.2, 1.5, "Dog"),), ()]
    assert (split.missing, split.merged_events, split.listed) == (("gone.wav",), 2, 3)


def test_the_original_folder_wins_over_the_resampled_one(tmp_path):
    write_tone(tmp_path / "original" / "a.wav", rate=44_100)
    data = strong_corpus(tmp_path, "a.wav\t0\t1\tDog\n", extra=", strong_folder_44k: original")
    assert load_corpus(data).splits["strong"].source.folder.name == "original"


def test_a_long_recording_is_cut_with_its_labels_and_padding_is_marked(tmp_path):
    clips = clips_of(strong_corpus(tmp_path, "a.wav\t1.6\t2.4\tDog\na.wav\t4.4\t5.1\tCat\n", {"a.wav": 5}))
    batch = clips[[0, 1, 2]]
    cat, dog = batch.strong.flatten(0, 1).T
    assert dog.nonzero().flatten().tolist() == list(range(40, 60))
    assert cat.nonzero().flatten().tolist() == list(range(110, 125))
    assert batch.weak.tolist() == [[0, 1], [0, 1], [1, 0]]
    assert batch.valid.sum(1).tolist() == [50, 50, 25]
    assert not batch.audio[2, 16_000:].any()


def test_rows_say_which_labels_they_have(data_file):
    clips = clips_of(data_file)
    batch = clips[[clips.positions[name][0] for name in ("unlabeled", "strong", "weak")]]
    assert batch.has_strong.tolist() == [False, True, False]
    assert batch.has_weak.tolist() == [False, True, True]
    assert batch.weak[2].sum() == len(clips.clips[clips.positions["weak"][0]].recording.tags)


def test_names_that_look_like_formulas_stay_text_and_read_back(tmp_path):
    events = {"=cmd().wav": [Event(0, 1, "@risk")], "'-a.wav": []}
    write_strong(tmp_path / "e.tsv", events)
    assert "'=cmd().wav\t0\t1\t'@risk" in (tmp_path / "e.tsv").read_text()
    assert read_strong(tmp_path / "e.tsv") == events


def test_batches_keep_their_proportions_and_depend_only_on_step_and_rank():
    pools = [(range(12), 2), (range(100, 130), 3)]
    ranks = [BatchPlan(pools, 1, rank, 2).batches(range(15)) for rank in range(2)]
    assert all(sum(position < 100 for position in batch) == 2 and len(batch) == 5 for rank in ranks for batch in rank)
    draws = Counter(position for rank in ranks for batch in rank for position in batch)
    assert {draws[position] for position in range(12)} == {5}
    assert {draws[position] for position in range(100, 130)} == {3}
    assert BatchPlan(pools, 1, 1, 2).batches(range(7, 15)) == ranks[1][7:]


def test_real_desed_metadata():
    folder, names = shared("desed"), ClassNames()
    events = read_strong(folder / "validation.tsv", names)
    assert (len(events), sum(map(len, events.values())), sum(not e for e in events.values())) == (1168, 4224, 15)
    assert len(read_weak(folder / "weak.tsv", names)) == 1578
    assert len(read_durations(folder / "validation_durations.tsv")) == 1168
    assert len(names.spellings) == 10
