from pathlib import Path

import pytest
from detecting import bursts, rows_of, stored_detector

from pmam_plugin import InputError
from pmam_plugin.audio.finding import Input
from pmam_plugin.audio.readers.header import Header
from pmam_plugin.prediction import predict
from pmam_plugin.prediction.batch.origins import Origins, start_in_metadata


@pytest.mark.parametrize(
    ("metadata", "start"),
    [
        ({"guano": {"Timestamp": "2024-05-12T05:30:00.250-04:00"}}, "2024-05-12T05:30:00.250000-04:00"),
        ({"guano": {"Timestamp": "2024-05-12 05:30:00"}}, "2024-05-12T05:30:00"),
        ({"guano": {"Timestamp": "dawn"}}, None),
        ({"comment": "Recorded at 05:30:00 12/05/2024 (UTC) by AudioMoth 24"}, "2024-05-12T05:30:00+00:00"),
        ({"comment": "Recorded at 05:30:00 12/05/2024 (UTC+10) by AudioMoth 24"}, "2024-05-12T05:30:00+10:00"),
        ({"comment": "Recorded at 05:30:00 12/05/2024 (UTC-3:30) by AudioMoth 24"}, "2024-05-12T05:30:00-03:30"),
    ],
)
def test_metadata_gives_the_start_in_the_zone_that_it_states(metadata, start):
    found = start_in_metadata(Header(16_000, 1, 1.0, **metadata))
    assert (found and found.isoformat()) == start


@pytest.mark.parametrize(
    ("path", "time_format", "start"),
    [
        ("SMA01234_20240512_053000.wav", None, "2024-05-12T05:30:00"),
        ("pond 2024-05-12 05.30.00.flac", None, "2024-05-12T05:30:00"),
        ("20241312_053000.wav", None, None),
        ("Y120240512_0530001.wav", None, None),
        ("7/120524/0530.wav", "%d%m%y/%H%M", "2024-05-12T05:30:00"),
        ("a1_2024133T05+0200.wav", "_%Y%jT%H%z", "2024-05-12T05:00:00+02:00"),
    ],
)
def test_names_give_the_start(path, time_format, start):
    found = Origins(time_format).start(Path(path), "")
    assert (found and found.isoformat()) == start


@pytest.mark.parametrize(
    ("origins", "message"),
    [
        (Origins("%H%M"), "needs a year"),
        (Origins("%Y%m%d%H%q"), "needs a year"),
        (Origins("%Y%m%d%H"), "matches no path"),
        (Origins(group="("), "not a regular expression"),
        (Origins(group="^SMA"), "matches no name"),
    ],
)
def test_patterns_that_cannot_work_are_refused(origins, message):
    with pytest.raises(InputError, match=message):
        origins.check([Input(Path("a.wav"), "a.wav", "a")])


def test_hours_are_counted_by_site_with_the_seconds_recorded(tmp_path, caplog):
    detector, season, out = stored_detector(), tmp_path / "season", tmp_path / "found"
    night = bursts(season / "pond/A_20240512_235959.wav", 0, 3)
    bursts(season / "wood/B_1.wav", 1, 2, "Recorded at 05:30:00 12/05/2024 (UTC+1) by AudioMoth")
    bursts(season / "wood/B_2.wav", 2)
    sirens = [event.onset for event in detector.events(night) if event.label == "Siren"]
    predict(detector, [season], out)
    assert "no start time: wood/B_2.wav" in caplog.text
    hours = rows_of(out / "counts_by_hour.tsv")
    assert [(row["site"], row["hour"], row["seconds"], row["Beep"]) for row in hours] == [
        ("pond", "2024-05-12T23:00:00", "1.0", "0"),
        ("pond", "2024-05-13T00:00:00", "2.0", "0"),
        ("wood", "2024-05-12T05:00:00+01:00", "2.0", "0"),
    ]
    assert [int(row["Siren"]) for row in hours[:2]] == [sum(at < 1 for at in sirens), sum(at >= 1 for at in sirens)]
    last = [row for row in rows_of(out / "events.tsv") if row["site"] == "pond"][-1]
    assert list(last)[-2:] == ["datetime", "site"]
    assert last["datetime"] == f"2024-05-13T00:00:{float(last['onset']) - 1:06.3f}"

    predict(detector, [season], out, group="([AB])_")
    night.rename(season / "A_night.wav")
    predict(detector, [season], out)
    assert rows_of(out / "counts_by_hour.tsv") == [row | {"site": site} for row, site in zip(hours, "AAB", strict=True)]
