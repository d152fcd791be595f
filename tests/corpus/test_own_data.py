import shutil
import unicodedata

import numpy as np
import pytest
import soundfile
from conftest import quick_config, write_tone

from pmam_plugin import pipeline
from pmam_plugin.audio.finding import AudioFolder
from pmam_plugin.corpus.annotations import Annotations
from pmam_plugin.corpus.initialising import initialise
from pmam_plugin.corpus.labels import Event
from pmam_plugin.corpus.reading import load_corpus
from pmam_plugin.corpus.sound_bank import synthesize
from pmam_plugin.corpus.splitting import assign, related
from pmam_plugin.errors import InputError

RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)"


def read(tmp_path, name, text):
    for audio in ("site/café.wav", "other.wav", "x/twin.wav", "y/twin.wav"):
        write_tone(tmp_path / "audio" / unicodedata.normalize("NFD", audio))
    (tmp_path / name).write_bytes(text.encode())
    annotations = Annotations(AudioFolder(tmp_path / "audio", any_depth=True))
    annotations.read([tmp_path / name])
    return annotations


def survey(folder, recordings=20, seconds=3):
    """Recordings from five sites, with a tone for a class in each; the last four have no labels."""
    rows = ["File;Start (s);End (s);Label"]
    for number in range(recordings + 4):
        write_tone(folder / "audio" / f"site{number % 5}" / f"{number}.flac", seconds, pitch=300 + number)
        rows += [f"{number}.flac;0,5;1,5;{'Owl' if number % 2 else 'Frog'}"] * (number < recordings)
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder / "audio", [folder / "labels.csv"]


def paths_by_split(data):
    return {name: {r.path.resolve() for r in split.recordings} for name, split in load_corpus(data).splits.items()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.tsv", "filename\tonset\toffset\tevent_label\nsite/café.wav\t0.5\t1.25\tOwl\n"),
        ("l.csv", "\ufeffSurvey\r\n\r\nSpecies;Recording;Start time [s];End time [s]\r\n Owl ;CAFÉ;0,5;1,25\r\n"),
        ("l.csv", "file,start,end,label\nC:\\field\\site\\café.wav,0.5,1.25,Owl\n"),
        ("café.csv", "start,end,label\n0.5,1.25,Owl\n"),
        ("café.txt", "0,500000\t1,250000\tOwl\r\n\\\t200.0\t900.0\r\n"),
        ("café.Table.1.selections.txt", f"{RAVEN}\tAnnotation\n1\tSpectrogram 1\t1\t0.5\t1.25\t0\t900\tOwl\n"),
        ("l.txt", f"{RAVEN}\tBegin File\tFile Offset (s)\tSpecies\n1\tS\t1\t60.5\t61.25\t0\t900\tcafé.wav\t0.5\tOwl\n"),
    ],
)
def test_label_files_of_every_kind_give_the_same_events(tmp_path, name, text):
    ((recording, events),) = read(tmp_path, name, text).events.items()
    assert (recording.parent.name, events) == ("site", [Event(0.5, 1.25, "Owl")])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("l.csv", "file,start,end,label\ntwin.wav,0,1,Owl\n", r"l\.csv, line 2: 'twin\.wav' could be any of"),
        ("l.csv", "file,start,label\nother.wav,0,Owl\n", "needs one for both onset and offset"),
        ("l.csv", "file,start (ms),end (ms),label\nother.wav,0,900,Owl\n", r"l\.csv.*start_\(ms\)"),
        ("l.csv", "file,start,end,label\nother.wav,0:01,0:02,Owl\n", "line 2: onset is '0:01'"),
        ("l.csv", "file,start,end,label\n", r"l\.csv: holds no labels"),
        ("l.csv", "file,start,end,label\nother.wav,0,1,Owl\0\n", "line 2: .* control character"),
        ("nobody.txt", "0\t1\tOwl\n", "no recording in .* has its name"),
        ("other.txt", "0\t1\tOwl\n1.5\t1.5\tOwl\n", r"other\.txt, line 2: the offset"),
    ],
)
def test_doubtful_label_files_are_refused(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, text)


def test_an_empty_audacity_file_is_a_recording_with_no_events(tmp_path):
    assert read(tmp_path, "other.txt", "").events == {tmp_path / "audio/other.wav": []}


def test_init_puts_each_recording_in_one_split_and_each_class_in_all(tmp_path):
    audio, labels = survey(tmp_path)
    data = initialise(audio, labels, tmp_path / "data")
    splits = paths_by_split(data)
    assert {name: len(paths) for name, paths in splits.items()} == {
        "strong": 12,
        "unlabeled": 4,
        "synth_val": 4,
        "test": 4,
    }
    assert len(set().union(*splits.values())) == 24
    assert all(
        split.classes == {"Owl", "Frog"} for name, split in load_corpus(data).splits.items() if name != "unlabeled"
    )
    with pytest.raises(InputError, match="already holds something"):
        initialise(audio, labels, tmp_path / "data")


def test_init_keeps_copies_and_groups_on_one_side(tmp_path):
    audio, labels = survey(tmp_path)
    by_site = paths_by_split(initialise(audio, labels, tmp_path / "sites", group=r"site\d"))
    sites = [
        {p.parent.name for name in names for p in by_site[name]}
        for names in (["strong", "unlabeled"], ["synth_val"], ["test"])
    ]
    assert sum(map(len, sites)) == len(set().union(*sites)) == 5
    for number in range(20):
        shutil.copy(audio / f"site{number % 5}" / f"{number}.flac", audio / f"copy{number}.flac")
    splits = paths_by_split(initialise(audio, labels, tmp_path / "copies"))
    assert {p.name[4:] for p in splits["unlabeled"] if "copy" in p.name} == {p.name for p in splits["strong"]}


def test_groups_join_through_shared_keys_and_a_rare_class_trains(tmp_path):
    a, b, c, d = (tmp_path / name for name in "abcd")
    assert related({a: [1], b: [2], c: [1, 2], d: []}) == [[a, b, c], [d]]
    for seed in range(10):
        assert assign([{"x"}] * 9 + [{"x", "rare"}], 0.4, 0.4, seed)[-1] == "train"


def test_an_event_beyond_its_recording_stops_init_with_nothing_written(tmp_path):
    audio, labels = survey(tmp_path, 2, seconds=1)
    with pytest.raises(InputError, match=r"labels\.csv: Frog from 0\.5 s in 0\.flac ends at 1\.5 s"):
        initialise(audio, labels, tmp_path / "data")
    assert not (tmp_path / "data").exists()


def test_long_recordings_with_strong_and_weak_labels_train_and_twelve_classes_travel(tmp_path, pmam):
    audio, labels = survey(tmp_path, 6, seconds=21)
    (tmp_path / "tags.csv").write_text('file,tags\n7.flac,"' + ",".join(f"类{n}" for n in range(10)) + '"\n')
    assert "each of their clips gets all their tags" in pmam(
        "init", audio, *labels, tmp_path / "tags.csv", "--out", tmp_path / "data"
    )
    pipeline.run(
        quick_config("pretrain.iterations=0", "finetune.full.epochs=0"), tmp_path / "data/data.yaml", tmp_path / "run"
    )
    pmam("predict", tmp_path / "run", audio / "site0/0.flac", "--out", tmp_path / "out")
    assert (tmp_path / "out/scores/0.tsv").read_text().partition("\n")[0].split("\t")[2:] == [
        "Frog",
        "Owl",
        *(f"类{n}" for n in range(10)),
    ]


def test_synthesized_labels_mark_what_is_audible_and_no_sound_is_in_two_splits(tmp_path):
    pitches = {"Low": range(400, 900, 100), "High": range(2000, 2500, 100)}
    time = np.arange(44_100 * 2) / 44_100
    sounding = ((time > 0.3) & (time < 0.7)) | ((time > 1.2) & (time < 1.6))
    for name, pitch in ((name, pitch) for name, listed in pitches.items() for pitch in listed):
        (tmp_path / "bank" / name).mkdir(parents=True, exist_ok=True)
        soundfile.write(
            tmp_path / "bank" / name / f"{pitch}.wav", 0.5 * np.sin(2 * np.pi * pitch * time) * sounding, 44_100
        )
    corpus = load_corpus(synthesize(tmp_path / "bank", tmp_path / "out", clips=30, seconds=4, rate=16_000))
    heard = {}
    for name, split in corpus.splits.items():
        for recording in split.recordings:
            frames = soundfile.read(recording.path)[0].reshape(-1, 800)
            spectra, starts = np.abs(np.fft.rfft(frames)), np.arange(80) * 0.05
            for label, listed in pitches.items():
                levels = spectra[:, [pitch // 20 for pitch in listed]] / np.median(
                    spectra[:, listed[0] // 20 - 8 :][:, :36]
                )
                events = [event for event in recording.events if event.label == label]
                inside = np.any([(starts >= e.onset) & (starts + 0.05 <= e.offset) for e in events] or [starts < 0], 0)
                near = np.any([(starts + 0.05 > e.onset) & (starts < e.offset) for e in events] or [starts < 0], 0)
                assert levels[inside].max(1).min(initial=np.inf) > levels[~near].max()
                heard.setdefault(name, set()).update(listed[column] for column in levels[inside].argmax(1)[2:3])
    assert {name: len(found) for name, found in heard.items()} == {"synth": 6, "synth_val": 2, "test": 2}
    assert len(set().union(*heard.values())) == 10
