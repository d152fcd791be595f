import numpy as np
import pytest
import soundfile

from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.prepare.synthesize import synthesize


def test_synthesized_labels_mark_what_is_audible_and_no_sound_is_in_two_splits(tmp_path):
    pitches = {"Low": range(400, 900, 100), "High": range(2000, 2500, 100)}
    time = np.arange(44_100 * 2) / 44_100
    sounding = ((time > 0.3) & (time < 0.7)) | ((time > 1.2) & (time < 1.6))
    for name, pitch in ((name, pitch) for name, listed in pitches.items() for pitch in listed):
        (tmp_path / "bank" / name).mkdir(parents=True, exist_ok=True)
        soundfile.write(
            tmp_path / "bank" / name / f"{pitch}.wav", 0.5 * np.sin(2 * np.pi * pitch * time) * sounding, 44_100
        )
    corpus = load_corpus(synthesize(tmp_path / "bank", tmp_path / "out", clips=30, seconds=4, sample_rate=16_000))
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


def two_calls(path, room_noise):
    """Half a second at each end of 20 s."""
    time = np.arange(20 * 8000) / 8000
    calls = 0.5 * np.sin(2 * np.pi * 2000 * time) * (abs(abs(time - 10) - 9) < 0.25)
    path.parent.mkdir(parents=True)
    soundfile.write(path, calls + np.random.default_rng(0).normal(0, room_noise, len(time)), 8000)


@pytest.mark.parametrize("room_noise", [0.001, 0.04])
def test_the_quiet_between_two_calls_is_not_labelled(tmp_path, room_noise):
    two_calls(tmp_path / "bank/Beep/a.wav", room_noise)
    corpus = load_corpus(synthesize(tmp_path / "bank", tmp_path / "out", clips=20, seconds=5, sample_rate=8000))
    lengths = []
    for recording in corpus.splits["synth"].recordings:
        sound = soundfile.read(recording.path)[0]
        for event in recording.events:
            spectrum = np.abs(np.fft.rfft(sound[round(event.onset * 8000) :][:2000]))
            assert spectrum[490:511].max() > 10 * np.median(spectrum[400:600])
            lengths.append(event.offset - event.onset)
    assert np.median(lengths) == pytest.approx(0.5, abs=0.02)
    assert max(lengths) < 2


def test_a_background_keeps_its_quiet_parts(tmp_path):
    two_calls(tmp_path / "bank/Beep/a.wav", 0)
    (tmp_path / "rooms").mkdir()
    room = np.random.default_rng(0).normal(0, 0.001, 60 * 8000)
    room[:800] += 0.9 * np.sin(2 * np.pi * 500 * np.arange(800) / 8000)
    soundfile.write(tmp_path / "rooms/a.wav", room, 8000)
    options = {"clips": 10, "seconds": 2, "sample_rate": 8000, "backgrounds": tmp_path / "rooms"}
    corpus = load_corpus(synthesize(tmp_path / "bank", tmp_path / "out", **options))
    spectra = [np.abs(np.fft.rfft(soundfile.read(r.path)[0])) for r in corpus.splits["synth"].recordings]
    assert sum(spectrum[1000] > 10 * np.median(spectrum) for spectrum in spectra) <= 1
