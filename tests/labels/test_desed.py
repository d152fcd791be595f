import pytest
from conftest import shared

from pmam_plugin.errors import InputError
from pmam_plugin.labels.class_names import ClassNames
from pmam_plugin.labels.desed import read_durations, read_strong, read_timed, read_weak, write_strong
from pmam_plugin.labels.events import Event
from pmam_plugin.labels.tags import write_weak

HEADER = "filename\tonset\toffset\tevent_label\n"


def table(folder, text):
    (folder / "t.tsv").write_bytes(text.encode())
    return folder / "t.tsv"


@pytest.mark.parametrize(
    "text",
    [
        "\ufefffilename,onset,offset,event_label\r\né.wav,0.5,1.25,Dog\r\n\r\nb.wav,,,\r\n",
        "My labels\n\n Event Label ;Filename;notes;ONSET;Offset\n dog ;é.wav;x;0,5;1,25\n;;;;\n;b.wav;;;\n",
        ',event_label,onset,offset,filename\n0,"Dog","0,5",1.25,é.wav\n1,,,,b.wav',
        HEADER + "é.wav\t0.5\t1.25\tDOG\n" + HEADER + "b.wav\n",
        HEADER + "é.wav\t00:00:00.5\t0:01,25\tDog\nb.wav\tNA\tNA\tNA\nb.wav\tnan\tNaN\t\n",
        "file,StartTime,Duration,class,confidence\né.wav,0.5,0.75,Dog,\nb.wav,0,0,,NA\n",
        "file,start (ms),end_ms,label\né.wav,500,1250,Dog\nb.wav\n",
        "file,Time,Duration,label\né.wav,0.5,0.75,Dog\nb.wav\n",
        "IN FILE,OFFSET,DURATION,MANUAL ID,CLIP LENGTH\né.wav,0.5,0.75,Dog,5\nb.wav\n",
        "path,t_start,t_end,duration,label\né.wav,0.5,1.25,10,Dog\nb.wav\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    events = read_strong(table(tmp_path, text), ClassNames(["Dog"]))
    assert events == {"é.wav": [Event(0.5, 1.25, "Dog")], "b.wav": []}


def test_hours_minutes_and_named_columns(tmp_path):
    path = table(tmp_path, "Datei;von;bis;Art;label\na.wav;1:02:03;62:04.5;Eule;1\n")
    columns = {"filename": "datei", "onset": "von", "offset": "bis", "event_label": "Art"}
    assert read_timed(path, columns=columns)["a.wav"].events == [Event(3723, 3724.5, "Eule")]


def test_every_bad_row_is_named_in_one_error(tmp_path):
    rows = {
        "a.wav\t1\t0.5\tDog": "the offset, 0.5 s, is not after",
        "a.wav\t-1\t0.5\tDog": "the onset, -1 s, is negative",
        "a.wav\tnan\t1\tDog": "onset is 'nan'",
        "a.wav\t0:61\t99\tDog": "onset is '0:61'",
        'a.wav\t0\t1\t"Dog"s': "broken quoting",
        "a.wav\t0\t1\t": "has times but no class",
        "a.wav\t0\t1\tnan": "has times but no class",
        "a.wav\t0\t1\tDog\\Cat": "the class 'Dog\\Cat' has a backslash",
        "a.wav\t0\t1\tDog\t7": "has more cells",
        "../a.wav\t0\t1\tDog": "'../a.wav' must be a name inside",
    }
    with pytest.raises(InputError, match="10 faults") as raised:
        read_strong(table(tmp_path, HEADER + "\n".join(rows)))
    for line, cause in enumerate(rows.values(), 2):
        assert f"t.tsv, line {line}: {cause}" in str(raised.value)


def test_stray_quotes_cannot_swallow_rows(tmp_path):
    text = 'file,start,end,label,notes\na.wav,0,1,Dog,"far\na.wav,2,3,Cat,\na.wav,4,5,Dog,5"\n'
    with pytest.raises(InputError, match="line 2: broken quoting"):
        read_strong(table(tmp_path, text))


def test_a_model_that_has_a_class_called_unknown_keeps_it(tmp_path):
    path = table(tmp_path, HEADER + "a.wav\t0\t1\tunknown\n")
    assert read_strong(path) == {"a.wav": []}
    assert read_strong(path, ClassNames(["Unknown"])) == {"a.wav": [Event(0, 1, "Unknown")]}


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("event_labels", ["Dog,Cat", "Owl, Frog", "NA"], [{"Dog", "Cat"}, {"Owl", "Frog"}, set()]),
        ("species", ["Crow, American", "Owl"], [{"Crow, American"}, {"Owl"}]),
        ("species", ["Owl, Frog", "Owl"], [{"Owl", "Frog"}, {"Owl"}]),
        (
            "tags",
            ["Crow, American", "Crow, Fish; Crow, American"],
            [{"Crow, American"}, {"Crow, Fish", "Crow, American"}],
        ),
        ("tags", ["Dog,Chewing, mastication,Cat"], [{"Dog", "Chewing, mastication", "Cat"}]),
    ],
)
def test_a_comma_parts_tags_unless_it_is_in_a_name(tmp_path, header, cells, expected):
    names = ClassNames()
    names.resolve("Chewing, mastication", "a timed table")
    text = f"filename\t{header}\n" + "".join(f"{number}.wav\t{cell}\n" for number, cell in enumerate(cells))
    tags = read_weak(table(tmp_path, text), names)
    assert list(tags.values()) == expected
    write_weak(tmp_path / "again.tsv", tags)
    assert read_weak(tmp_path / "again.tsv", ClassNames()) == tags


def test_formulas_are_written_as_text_and_read_back(tmp_path):
    events = {"=cmd().wav": [Event(0, 1, "@risk")], "'-a.wav": [], "-0Gj8-vB1q4_30_40.wav": []}
    write_strong(tmp_path / "e.tsv", events)
    assert "'=cmd().wav\t0\t1\t'@risk" in (tmp_path / "e.tsv").read_text()
    assert "\n-0Gj8-vB1q4_30_40.wav\t" in (tmp_path / "e.tsv").read_text()
    assert read_strong(tmp_path / "e.tsv") == events


def test_real_desed_metadata():
    folder, names = shared("desed"), ClassNames()
    events = read_strong(folder / "validation.tsv", names)
    assert (len(events), sum(map(len, events.values())), sum(not e for e in events.values())) == (1168, 4224, 15)
    assert len(read_weak(folder / "weak.tsv", names)) == 1578
    assert len(read_durations(folder / "validation_durations.tsv")) == 1168
    assert len(names.spellings) == 10
