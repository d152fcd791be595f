import shutil
from pathlib import Path

import pytest
import soundfile
from conftest import quick_config, write_tone

from pmam_plugin import pipeline
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.errors import InputError
from pmam_plugin.labels.events import Event
from pmam_plugin.prepare.init import initialise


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


def test_init_puts_each_recording_in_one_split_and_each_class_in_all(tmp_path):
    audio, labels = survey(tmp_path)
    data = initialise(audio, labels, tmp_path / "data")
    splits = paths_by_split(data)
    assert (len(splits["strong"]), len(splits["unlabeled"])) == (14, 4)
    assert len(set().union(*splits.values())) == 24
    assert all(
        split.classes == {"Owl", "Frog"} for name, split in load_corpus(data).splits.items() if name != "unlabeled"
    )
    assert paths_by_split(initialise(audio, labels, tmp_path / "data", seed=1)) == splits
    with pytest.raises(InputError, match="already holds something"):
        initialise(audio, labels, audio)


def test_init_keeps_copies_and_groups_on_one_side(tmp_path):
    audio, labels = survey(tmp_path)
    by_site = paths_by_split(initialise(audio, labels, tmp_path / "sites", group=r"site\d"))
    sites = [
        {p.parent.name for name in names for p in by_site[name]}
        for names in (["strong", "unlabeled"], ["synth_val"], ["test"])
    ]
    assert sum(map(len, sites)) == len(set().union(*sites)) == 5
    for number in range(20):
        sound, rate = soundfile.read(audio / f"site{number % 5}" / f"{number}.flac")
        soundfile.write(audio / f"copy{number}.flac", sound / 2, rate)
        shutil.copy(audio / f"site{number % 5}" / f"{number}.flac", audio / f"exact{number}.flac")
    splits = paths_by_split(initialise(audio, labels, tmp_path / "copies"))
    assert {p.name[4:] for p in splits["unlabeled"] if "copy" in p.name} == {p.name for p in splits["strong"]}
    assert not any("exact" in path.name for paths in splits.values() for path in paths)


def test_every_bad_file_and_row_is_named_and_nothing_is_written(tmp_path):
    audio, labels = survey(tmp_path, 3, seconds=1)
    (audio / "site2/2.flac").write_text("not audio")
    (tmp_path / "3.txt").write_text("0\t1\tOwl\n0.7\t0.2\tOwl\n")
    with pytest.raises(InputError, match="4 faults") as raised:
        initialise(audio, [*labels, tmp_path / "3.txt"], tmp_path / "data")
    for cause in ("line 2: Frog from 0.5 s in 0.flac ends at 1.5 s", "line 3: Owl", "2.flac: damaged", "3.txt, line 2"):
        assert cause in str(raised.value)
    assert not (tmp_path / "data").exists()


def test_a_bad_file_with_no_labels_is_named_and_left_out(tmp_path, caplog):
    audio, _ = survey(tmp_path, 0, seconds=1)
    (audio / "empty.m4a").touch()
    assert len(paths_by_split(initialise(audio, [], tmp_path / "data", validation=0, test=0))["unlabeled"]) == 4
    assert "empty.m4a: damaged" in caplog.text


def test_stretches_and_choices_reach_the_corpus_from_the_working_directory(tmp_path, pmam, monkeypatch):
    for number, name in enumerate("ab"):
        write_tone(tmp_path / f"audio/{name}.wav", 4, pitch=400 + 100 * number, channels=2)
    (tmp_path / "a.txt").write_text("1\t3\tAnnotated\n1\t1.5\thoot\n2\t2\tCrow, American\n2.5\t2.75\tUnknown\n")
    (tmp_path / "b.csv").write_text("von,bis,label\n0,1,Car\n0,0.5,screech\n")
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    pmam(
        *("init", "../audio", "../a.txt", "../b.csv", "--out", ".", "--validation", 0, "--test", 0, "--channel", 2),
        *("--merge", "Owl=hoot", "--classes", "Owl;Crow, American", "--point-seconds", 0.5),
        *("--column", "onset=von", "--column", "offset=bis"),
    )
    assert sorted(path.name for path in Path().iterdir()) == ["data.yaml", "project.json", "strong.tsv"]
    corpus = load_corpus("data.yaml")
    assert (corpus.channel, corpus.clip_seconds_given) == (2, False)
    assert [(recording.events, recording.unjudged) for recording in corpus.splits["strong"].recordings] == [
        ((Event(1, 1.5, "Owl"), Event(1.75, 2.25, "Crow, American")), ((0, 1), (2.5, 2.75), (3, 4))),
        ((), ()),
    ]


def test_long_recordings_with_strong_and_weak_labels_train_and_twelve_classes_travel(tmp_path, pmam):
    audio, labels = survey(tmp_path, 6, seconds=21)
    (tmp_path / "tags.csv").write_text('file,tags\n7.flac,"' + ",".join(f"类{n}" for n in range(10)) + '"\n')
    pmam("init", audio, *labels, tmp_path / "tags.csv", "--out", tmp_path / "data")
    pipeline.run(
        quick_config("pretrain.iterations=0", "finetune.full.epochs=0"), tmp_path / "data/data.yaml", tmp_path / "run"
    )
    pmam("predict", tmp_path / "run", audio / "site0/0.flac", "--out", tmp_path / "out")
    assert (tmp_path / "out/scores/0.tsv").read_text().partition("\n")[0].split("\t")[2:] == [
        "Frog",
        "Owl",
        *(f"类{n}" for n in range(10)),
    ]
