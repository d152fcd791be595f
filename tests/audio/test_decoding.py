import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile

from pmam_plugin.audio.decoding import Converter, audio_header, read_stretch, stream_audio
from pmam_plugin.audio.readers.ffmpeg import FfmpegReader
from pmam_plugin.audio.readers.header import NoSoundError
from pmam_plugin.errors import InputError

RATE = 48_000
SECONDS = 4
TIME = np.arange(SECONDS * RATE) / RATE
SOUND = 0.4 * np.sin(2 * np.pi * (300 + 200 * TIME) * TIME) + np.random.default_rng(0).normal(0, 0.003, len(TIME))
CODECS = {
    "m4a": "aac",
    "mp4": "aac",
    "aac": "aac",
    "webm": "libopus",
    "mkv": "aac",
    "avi": "libmp3lame",
    "wv": "wavpack",
}
CHUNKED = ["wav", "rf64", "w64", "aiff", "caf"]
FORMATS = [*CHUNKED, "flac", "ogg", "mp3", *CODECS]


def encode(path, codec, video_seconds=0, **options):
    with av.open(str(path), "w", options=options) as container:
        audio = container.add_stream(codec, rate=RATE, layout="mono") if codec else None
        if video_seconds:
            video = container.add_stream("mpeg4", rate=5, width=16, height=16)
            for number in range(5 * video_seconds):
                picture = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
                picture.pts, picture.time_base = number, Fraction(1, 5)
                container.mux(video.encode(picture))
            container.mux(video.encode(None))
        if audio:
            frame = av.AudioFrame.from_ndarray(SOUND[None].astype(np.float32), "fltp", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            container.mux(audio.encode(frame) + audio.encode(None))
    return path


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """The same sound in every format, by suffix. The videos' pictures outlast it."""
    folder = tmp_path_factory.mktemp("formats")
    for suffix in FORMATS:
        path = folder / f"a.{suffix}"
        if suffix in CODECS:
            options = {"movflags": "faststart"} if suffix in ("m4a", "mp4") else {}
            encode(path, CODECS[suffix], 5 if suffix in ("mp4", "mkv") else 0, **options)
        else:
            soundfile.write(path, SOUND, RATE)
    return {suffix: folder / f"a.{suffix}" for suffix in FORMATS}


def decode(path, channel=None):
    return np.concatenate(list(stream_audio(path, None, channel)))


def with_guano(path, fields):
    text = f"GUANO|Version: 1.0\n{fields}\n".encode().ljust(200)
    content = path.read_bytes()[8:] + b"guan" + struct.pack("<I", len(text)) + text
    return saved(path, b"RIFF" + struct.pack("<I", len(content)) + content)


def saved(path, content):
    path.write_bytes(content)
    return path


def id3(size):
    """A tag whose content is as random as a picture's."""
    frame = b"PRIV" + (size - 10).to_bytes(4, "big") + bytes(2) + np.random.default_rng(1).bytes(size - 10)
    return b"ID3\3\0\0" + bytes(size >> shift & 127 for shift in (21, 14, 7, 0)) + frame


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_is_read_whole_and_a_stretch_is_a_slice_of_it(clean, suffix):
    header, samples = audio_header(clean[suffix]), decode(clean[suffix])
    assert (header.sample_rate, header.channels, header.cut_off) == (RATE, 1, False)
    assert header.duration == pytest.approx(SECONDS, abs=0.05)
    assert header.duration == pytest.approx(len(samples) / RATE, abs=0.025)
    if suffix not in ("aac", "avi"):  # these do not record their encoder's delay
        assert (samples[: len(SOUND)] - SOUND).std() < 0.02
    for onset, offset in [(0, 0.25), (2.5, 3), (3.75, 9), (7, 8)]:
        expected = samples[round(onset * RATE) : round(offset * RATE)]
        np.testing.assert_allclose(read_stretch(clean[suffix], onset, offset), expected, atol=0.02)


@pytest.mark.parametrize("suffix", [*CHUNKED, "flac", "ogg", "mp3"])
def test_a_clean_file_gives_libsndfiles_samples(clean, suffix):
    expected = soundfile.read(clean[suffix], dtype="float32")[0]
    np.testing.assert_allclose(decode(clean[suffix]), expected, rtol=0, atol=1e-5 if suffix == "mp3" else 0)


@pytest.mark.parametrize("suffix", FORMATS)
def test_what_survives_of_a_cut_off_file_is_used_and_reported(clean, tmp_path, suffix, caplog):
    content = clean[suffix].read_bytes()
    path = saved(tmp_path / f"cut.{suffix}", content[: len(content) * 7 // 10 + 1])
    header, samples = audio_header(path), decode(path)
    assert header.cut_off
    assert f"cut.{suffix}: is cut off" in caplog.text
    assert 1 < header.duration < 3.3
    assert header.duration == pytest.approx(len(samples) / RATE, abs=0.025)
    np.testing.assert_allclose(samples[:-3000], decode(clean[suffix])[: len(samples) - 3000], atol=1e-6)


@pytest.mark.parametrize("tags", [b"", b"LIST\x0c\0\0\0INFOICMT\0\0\0\0"])
@pytest.mark.parametrize("declared", [0, 9000, 2 * len(SOUND) + 44, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_is_read_to_its_last_sample_whatever_its_size_says(clean, tmp_path, declared, tags):
    whole = clean["wav"].read_bytes()
    sizes = struct.pack("<I", (declared + 36) % 2**32), struct.pack("<I", declared)
    path = saved(tmp_path / "a.wav", whole[:4] + sizes[0] + whole[8:40] + sizes[1] + whole[44:] + tags)
    assert not audio_header(path).cut_off
    np.testing.assert_array_equal(decode(path), decode(clean["wav"]))


@pytest.mark.parametrize("suffix", CHUNKED)
@pytest.mark.parametrize("written", [0, 5000])
def test_a_header_from_early_in_the_recording_hides_nothing(clean, tmp_path, suffix, written):
    soundfile.write(tmp_path / f"early.{suffix}", SOUND[:written], RATE)
    early, whole = (tmp_path / f"early.{suffix}").read_bytes(), clean[suffix].read_bytes()
    path = saved(tmp_path / f"a.{suffix}", early + whole[len(early) :])
    np.testing.assert_array_equal(decode(path), decode(clean[suffix]))


def test_the_reader_for_wavs_over_four_gigabytes_ignores_the_size(clean, tmp_path):
    whole = clean["wav"].read_bytes()
    reader = FfmpegReader(saved(tmp_path / "a.wav", whole[:40] + b"\0\1\0\0" + whole[44:]), ignore_length=True)
    assert reader.header.duration == SECONDS
    np.testing.assert_array_equal(np.concatenate(list(reader.blocks()))[:, 0], decode(clean["wav"]))


@pytest.mark.parametrize("tail", [b"TAG" + bytes(125), id3(5000), bytes(500), b"junk\2\0\0\0ab" * 2], ids=len)
def test_tags_and_padding_after_the_samples_are_not_sound(clean, tmp_path, tail):
    assert len(decode(saved(tmp_path / "a.wav", clean["wav"].read_bytes() + tail))) == len(SOUND)


@pytest.mark.parametrize("declared", [0, RATE, len(SOUND) - 100])
def test_a_flac_of_unknown_or_stale_length_is_read_whole(clean, tmp_path, declared):
    content = bytearray(clean["flac"].read_bytes())
    content[22:26] = declared.to_bytes(4, "big")
    path = saved(tmp_path / "a.flac", content)
    assert (audio_header(path).duration, audio_header(path).cut_off) == (SECONDS, False)
    np.testing.assert_array_equal(decode(path), decode(clean["flac"]))


def test_mp3s_with_no_length_with_pictures_or_joined_are_read_to_their_last_frame(clean, tmp_path):
    counted = clean["mp3"].read_bytes()
    uncounted = encode(tmp_path / "plain.mp3", "libmp3lame", write_xing="0").read_bytes()
    soundfile.write(tmp_path / "other.mp3", np.c_[SOUND, SOUND][::2], RATE // 2)
    for number, (content, seconds) in enumerate([
        (counted[counted.index(counted[:2], 4) :], 4),
        (uncounted + b"TAG" + bytes(125), 4),
        (id3(90_000) + counted, 4),
        (counted * 2, 8),
        ((id3(90_000) + counted) * 2, 8),
        ((id3(90_000) + uncounted) * 2, 8),
        (counted + (tmp_path / "other.mp3").read_bytes(), 8),
    ]):  # fmt: skip
        path = saved(tmp_path / f"{number}.mp3", content)
        header = audio_header(path)
        assert (header.duration, header.cut_off) == (pytest.approx(seconds, abs=0.15), False), number
        assert len(decode(path)) / RATE == pytest.approx(header.duration, abs=0.002), number
    assert audio_header(saved(tmp_path / "cut.mp3", uncounted[:-50])).cut_off


def test_joined_oggs_are_read_to_the_end(clean, tmp_path):
    soundfile.write(tmp_path / "b.ogg", SOUND[:RATE], RATE)
    path = saved(tmp_path / "a.ogg", clean["ogg"].read_bytes() + (tmp_path / "b.ogg").read_bytes())
    assert audio_header(path).duration == len(decode(path)) / RATE == pytest.approx(5, abs=0.03)


def test_an_mp3_in_a_wav_is_read_to_the_end(tmp_path):
    assert 0 <= len(decode(encode(tmp_path / "a.wav", "libmp3lame"))) - len(SOUND) < 2500


def test_joined_flacs_are_not_taken_for_the_first_alone(clean, tmp_path):
    with pytest.raises(InputError, match="FLAC files joined"):
        decode(saved(tmp_path / "a.flac", clean["flac"].read_bytes() * 2))


@pytest.mark.parametrize("suffix", ["flac", "ogg", "m4a"])
def test_damage_in_the_middle_is_refused_as_it_would_shift_the_times(clean, tmp_path, suffix):
    content = bytearray(clean[suffix].read_bytes())
    content[len(content) // 2 : len(content) // 2 + 1500] = bytes(1500)
    with pytest.raises(InputError, match=rf"a\.{suffix}: damaged"):
        decode(saved(tmp_path / f"a.{suffix}", content))


def test_files_with_no_usable_sound_are_named_with_the_cause(clean, tmp_path):
    wav = clean["wav"].read_bytes()
    saved(tmp_path / "other.wav", wav)
    for name, content, message in [
        ("empty.wav", b"", "not an audio file"),
        ("header.wav", wav[:44], "holds no audio"),
        ("joined.wav", wav * 2, "two WAV files joined"),
        ("page.m4a", b"<html>Not found</html>", "not an audio file"),
        ("list.mp4", b"ffconcat version 1.0\nfile other.wav\n", "not an audio file"),
    ]:
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
            audio_header(saved(tmp_path / name, content))
    with pytest.raises(NoSoundError, match=r"mute\.mp4"):
        audio_header(encode(tmp_path / "mute.mp4", None, 1))


@pytest.mark.parametrize("chunk", [500, 70_000, len(SOUND)])
def test_channels_that_cancel_are_heard_and_others_are_averaged(chunk):
    def convert(*channels):
        converter, samples = Converter(RATE, RATE), np.stack(channels, 1)
        return np.concatenate([converter(samples[at : at + chunk]) for at in range(0, len(samples), chunk)])

    hiss = np.random.default_rng(1).normal(0, 0.001, len(SOUND))
    np.testing.assert_allclose(convert(SOUND, hiss - 0.9 * SOUND), SOUND, atol=1e-7)
    np.testing.assert_allclose(convert(0 * hiss, SOUND, -SOUND), SOUND, atol=1e-7)
    np.testing.assert_allclose(convert(SOUND, hiss), (SOUND + hiss) / 2, atol=1e-7)
    np.testing.assert_allclose(convert(hiss + 0.1, hiss[::-1] - 0.1), (hiss + hiss[::-1]) / 2, atol=1e-7)


def test_a_channel_can_be_chosen(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.c_[SOUND[::-1], SOUND], RATE)
    np.testing.assert_allclose(decode(tmp_path / "a.wav", 2), SOUND, atol=1e-4)
    np.testing.assert_allclose(read_stretch(tmp_path / "a.wav", 0, 1, 2), SOUND[:RATE], atol=1e-4)
    with pytest.raises(InputError, match=r"a\.wav: has no channel 3"):
        decode(tmp_path / "a.wav", 3)


def test_a_tag_that_is_not_utf8_does_not_stop_a_file(tmp_path):
    path = tmp_path / "tagged.flac"
    with soundfile.SoundFile(path, "w", RATE, 1) as file:
        file.title = "MXsange"
        file.write(SOUND)
    path.write_bytes(path.read_bytes().replace(b"MXsange", "Mésange".encode("latin-1")))
    assert audio_header(path).duration == SECONDS


@pytest.mark.parametrize(
    ("stored_rate", "factor", "true_rate"), [(38_400, "10", 384_000), (384_000, "10", 384_000), (8000, "1", 8000)]
)
def test_guanos_time_expansion_gives_the_true_rate_and_times(tmp_path, stored_rate, factor, true_rate):
    with soundfile.SoundFile(tmp_path / "a.wav", "w", stored_rate, 1, "FLOAT") as file:
        file.comment = "Recorded at 21:00:00 01/06/2024 (UTC)"
        file.write(SOUND)
    path = with_guano(tmp_path / "a.wav", f"Timestamp:  2024-06-01T21:00:00\nTE: {factor}")
    header = audio_header(path)
    assert (header.sample_rate, header.duration) == (true_rate, len(SOUND) / true_rate)
    assert (header.guano["Timestamp"], header.comment[:17]) == ("2024-06-01T21:00:00", "Recorded at 21:00")
    np.testing.assert_allclose(read_stretch(path, 0.25, 0.5), SOUND[true_rate // 4 : true_rate // 2], atol=1e-7)
