import unicodedata
from types import SimpleNamespace

import pytest
from conftest import write_tone

from pmam_plugin.audio.finding import AudioFolder
from pmam_plugin.errors import InputError
from pmam_plugin.labels.annotations import LabelReader
from pmam_plugin.labels.class_names import ClassNames
from pmam_plugin.labels.events import Event, TimedLabels
from pmam_plugin.labels.formats import Layout
from pmam_plugin.labels.matching import Catalogue

RAVEN = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tHigh Freq (Hz)"
BIRDNET = f"{RAVEN}\tCommon Name\tSpecies Code\tConfidence\tBegin Path\tFile Offset (s)"
OWL = Event(0.5, 1.25, "Owl")


def selection(onset=0.5, offset=1.25):
    return f"\n1\tSpectrogram 1\t1\t{onset}\t{offset}\t0\t900"


@pytest.fixture(scope="module")
def audio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audio")
    for number, name in enumerate(("site/café.wav", "other.wav", "x/twin.wav", "y/twin.wav")):
        write_tone(folder / unicodedata.normalize("NFD", name), pitch=300 + number)
    return folder


@pytest.fixture
def read(audio, tmp_path):
    def call(files, *, as_folder=False, point_seconds=None, channel=None, **layout):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(text.encode())
        catalogue, names = Catalogue(AudioFolder(audio), {}, {}), ClassNames()
        reader = LabelReader(catalogue, names, channel=channel, point_seconds=point_seconds)
        claims, *_ = reader.read(
            dict.fromkeys([tmp_path] if as_folder else map(tmp_path.joinpath, files), Layout(**layout))
        )
        by_path = {catalogue.paths[claim.recording]: claim for claim in claims}
        timed = {path: claim.timed(names) for path, claim in by_path.items() if claim.is_timed}
        return SimpleNamespace(
            audio=catalogue.audio,
            timed=timed,
            events={path: labels.events for path, labels in timed.items()},
            tags={path: claim.classes(names) for path, claim in by_path.items() if not claim.is_timed},
            missing=reader.unmatched,
        )

    return call


def by_name(annotations):
    return {annotations.audio.name_of(path): events for path, events in annotations.events.items()}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.tsv", "filename\tonset\toffset\tevent_label\nsite/café.wav\t0.5\t1.25\tOwl\n"),
        ("l.csv", "\ufeffSurvey\r\n\r\nSpecies;Recording;Start time [s];End time [s]\r\n Owl ;CAFÉ;0,5;1,25\r\n"),
        ("l.csv", "file,start,end,label\nC:\\field\\site\\café.wav,0.5,1.25,Owl\n"),
        ("l.csv", "file,tmin,tmax,label\n/home/me/Desktop/café.wav,0.5,1.25,Owl\n"),
        ("café.csv", "onset_s,offset_s,label\n0.5,1.25,Owl\n"),
        ("café.txt", "0,500000\t1,250000\tOwl\r\n\\\t200.0\t900.0\r\n"),
        ("café.Table.1.selections.txt", f"{RAVEN}\tAnnotation\t{selection()}\tOwl\n"),
        ("café.txt", f'{RAVEN}\tAnnotation\tSpecies\tNotes{selection()}\t"faint\tOwl\t"far" or 5" off\n'),
        ("café.txt", f"{RAVEN}\tSpecies\tAnnotation{selection()}\t\tOwl\n"),
        ("l.txt", f"{RAVEN}\tBegin File\tFile Offset (s)\tSpecies{selection(60.5, 61.25)}\tcafé.wav\t0.5\tOwl\n"),
        ("all.txt", f"{BIRDNET}{selection(9.5, 10.25)}\tOwl\towl1\t1.0\t/data/café.wav\t0.5\n"),
        (
            "café.BirdNET.results.csv",
            "Start (s),End (s),Scientific name,Common name,Confidence\n0.5,1.25,Strix,Owl,1\n",
        ),
        ("café.BirdNET.results.txt", "0.5\t1.25\tOwl\t1.0\n"),
    ],
)
def test_label_files_of_every_kind_give_the_same_events(read, name, text):
    ((recording, events),) = read({name: text}).events.items()
    assert (recording.parent.name, events) == ("site", [OWL])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("other.txt", ""),
        ("other.Table.1.selections.txt", RAVEN),
        ("l.csv", "file,start,end,label\nother.wav,NA,NA,NA\n"),
        ("l.txt", f"{BIRDNET}{selection(0, 3)}\tnocall\tnocall\t1.0\tother.wav\t0\n"),
    ],
)
def test_a_recording_with_no_events(read, audio, name, text):
    assert read({name: text}).timed == {audio / "other.wav": TimedLabels()}


@pytest.mark.parametrize(
    "text",
    [
        "0.2\t1.8\tannotated\n0.5\t1.25\tOwl\n1.3\t1.4\t\n1.5\t1.5\tOwl\n",
        f"{RAVEN}\tSpecies{selection(0.2, 1.8)}\tAnnotated{selection()}\tOwl"
        f"{selection(1.3, 1.4)}{selection(1.5, 1.5)}\tOwl",
    ],
)
def test_stretches_points_and_selections_with_no_class(read, audio, text):
    expected = TimedLabels([OWL], unknown=[(1.3, 1.4)], annotated=[(0.2, 1.8)], points=[Event(1.5, 1.5, "Owl")])
    assert read({"other.txt": text}).timed == {audio / "other.wav": expected}


def test_a_raven_table_over_several_files_with_a_selection_across_two(read):
    text = (
        f"{RAVEN}\tBegin Path\tEnd Path\tFile Offset (s)\tAnnotation"
        f"{selection(1.5, 2.5)}\tC:\\f\\other.wav\tC:\\f\\y\\twin.wav\t1.5\tFrog"
        f"{selection(4.5, 5.25)}\tC:\\f\\x\\twin.wav\tC:\\f\\x\\twin.wav\t0.5\tOwl"
    )
    assert by_name(read({"other.Table.1.selections.txt": text})) == {
        "other.wav": [Event(1.5, 2, "Frog")],
        "y/twin.wav": [Event(0, 0.5, "Frog")],
        "x/twin.wav": [OWL],
    }


def test_birdnets_last_window_ends_with_the_recording(read):
    text = f"{BIRDNET}{selection(0, 3)}\tOwl\towl1\t0.8\tother.wav\t0\n"
    assert by_name(read({"l.txt": text})) == {"other.wav": [Event(0, 2, "Owl", 0.8)]}


def test_labels_for_a_namesake_that_is_not_here_stay_off_the_one_that_is(read):
    annotations = read({"l.csv": "file,start,end,label\n/d/site/café.wav,0.5,1.25,Owl\n/d/lake/café.wav,0,1,Frog\n"})
    assert (list(annotations.events.values()), annotations.missing) == ([[OWL]], {"/d/lake/café.wav"})


def test_a_folder_that_mirrors_the_audio_and_holds_other_files(read, caplog):
    files = {
        "x/twin.txt": "0.5\t1.25\tOwl\n",
        "y/twin.selections.txt": f"{RAVEN}\tBegin File\tAnnotation{selection()}\ttwin.wav\tFrog\n",
        "x/CONFIG.TXT": "Device ID : 24F319055FDF\nSample rate (Hz) : 48000\n",
        "other.CSV": "PPS_NUMBER,AUDIOMOTH_TIME\n0,2024-05-28T10:00:00\n",
        "notes.txt": "Windy.\n",
        "other.TextGrid": "",
    }
    assert by_name(read(files, as_folder=True)) == {"x/twin.wav": [OWL], "y/twin.wav": [OWL._replace(label="Frog")]}
    assert "passed over 4 files" in caplog.text
    assert "x/CONFIG.TXT" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("l.csv", "file,start,end,label\ntwin.wav,0,1,Owl\n", r"l\.csv, line 2: 'twin\.wav' could be any of"),
        ("l.csv", "file,start,end,label\na/other.wav,0,1,Owl\nb/other.wav,0,1,Owl\n", "could be 'a/other.wav' or"),
        ("l.csv", "file,start,label\nother.wav,0,Owl\n", "needs one for both onset and offset"),
        ("l.csv", "file,start,end,label,species\nother.wav,0,1,1,Owl\n", "'label', 'species'.*--column event_label="),
        ("l.csv", "file,start,end,Art\nother.wav,0,1,Owl\n", "has no column of classes"),
        ("l.csv", "file,start,end,label\n", r"l\.csv: holds no labels"),
        ("l.csv", "file,start,end,label\nother.wav,0,1,Owl\0\n", "line 2: .* control character"),
        ("nobody.txt", "0\t1\tOwl\n", "no recording in .* has its name"),
        ("other.TextGrid", 'File type = "ooTextFile"\n', "do not read .TextGrid files. We read Audacity"),
        ("other.txt", "0 16000 Owl\n", "We read Audacity"),
        (
            "l.txt",
            f"{RAVEN}\tBegin File\tSpecies{selection()}\tother.wav\tOwl{selection(2.5, 3)}\tcafé.wav\tOwl",
            "add the measurement File Offset",
        ),
    ],
)
def test_doubtful_label_files_are_refused(read, name, text, message):
    with pytest.raises(InputError, match=message):
        read({name: text})


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("von,bis", "0,1"),
        ("t0,t1", "0,1"),
        ("at,duration", "0,1"),
        ("onset_sample,x", "0,"),
        ("when,x", "0:01,"),
        ("a,b", "0.5,"),
    ],
)
def test_a_table_with_unrecognised_times_is_not_read_as_tags(read, audio, header, cells):
    files = {"l.csv": f"file,{header},label\nother.wav,{cells},Owl\n"}
    with pytest.raises(InputError, match=r"could be times.*--column onset=HEADER"):
        read(files)
    assert read(files, as_tags=True).tags == {audio / "other.wav": {"Owl"}}


def test_tags_may_come_with_numbers_that_are_no_times_and_with_commas_in_timed_classes(read, audio):
    files = {
        "tags.csv": ',file,latitude,fold,duration,tags\n0,other.wav,52.1,1,2.0,"Crow, American, Owl"\n',
        "café.txt": "0\t1\tCrow, American\n",
    }
    assert read(files).tags == {audio / "other.wav": {"Crow, American", "Owl"}}


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        ("0.500000 \t Owl \n", {}),
        ("0.5 Owl\n", {}),
        ("0.5,Owl\n", {}),
        ("0,5;Owl\n", {}),
        ("onset (ms),label\n500,Owl\n", {}),
        ("time,label\n0.5,Owl\n", {"columns": {"onset": "time"}}),
        ("Owl\t7\t0.5\n", {"columns": {"onset": "3", "event_label": "1"}}),
        ("0.5\n", {"label": "Owl"}),
        ("onset\n0.5\n", {"label": "Owl"}),
        ("start,end\n0.5,1.25\n", {"label": "Owl"}),
        ("0.5\t1.25\n", {"label": "Owl"}),
        ("8000 Owl\n", {"in_samples": True}),
        ("8000\t20000\tOwl\n", {"in_samples": True}),
        ("8000 20000 Owl\n", {"in_samples": True, "columns": {"onset": "1", "offset": "2", "event_label": "3"}}),
    ],
)
def test_onsets_samples_and_files_with_no_class_are_read_only_when_the_user_says_so(read, audio, text, layout):
    assert read({"other.txt": text}, point_seconds=0.75, **layout).events == {audio / "other.wav": [OWL]}
    if text != "0.5\t1.25\n":  # which is an Audacity label with no text
        with pytest.raises(InputError):
            read({"other.txt": text})


def test_samples_with_a_thousands_separator_are_refused(read):
    with pytest.raises(InputError, match="line 1: onset is '8,000'"):
        read({"other.txt": "8,000\t12,000\tOwl\n"}, in_samples=True)


def test_a_raven_selection_on_another_channel_is_no_event(read, audio, caplog):
    text = f"{RAVEN}\tSpecies{selection()}\tOwl\n2\tSpectrogram 1\t2\t1.5\t1.75\t0\t900\tOwl\n"
    assert read({"other.txt": text}, channel=1).timed == {audio / "other.wav": TimedLabels([OWL], [(1.5, 1.75)])}
    assert "other.txt, line 3" in caplog.text
    assert len(read({"other.txt": text}).events[audio / "other.wav"]) == 2


def test_a_detectors_confidences_become_soft_labels_only_when_asked(read, audio):
    files = {"events.tsv": "filename\tonset\toffset\tevent_label\tconfidence\nother.wav\t0.5\t1.25\tOwl\t0.6\n"}
    with pytest.raises(InputError, match="line 2: has a confidence"):
        read(files)
    assert by_name(read(files, columns={"confidence": ""})) == {"other.wav": [OWL]}
    assert by_name(read(files, columns={"confidence": "confidence"})) == {"other.wav": [OWL._replace(confidence=0.6)]}


def test_the_labels_of_a_folder_that_is_gone_do_not_go_to_a_namesake(read, audio):
    rows = f"file,start,end,label\n{audio}/lake/café.wav,0,1,Frog\n{audio}/lake/other.wav,0,1,Frog\n"
    assert read({"l.csv": rows}).timed == {}
    with pytest.raises(InputError, match=r"lies in another folder than site/caf"):
        read({"lake/café.txt": "0\t1\tFrog\n"}, as_folder=True)
