from pathlib import PureWindowsPath

from pmam_plugin.audio.finding import AudioFolder, below_common_folder, find_audio


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def test_linked_folders_are_followed_once_and_what_is_passed_over_is_named(tmp_path, caplog):
    folder = tmp_path / "rec"
    touch(folder, "z/a.M4A", "b.mp4", "c.w64", "._b.mp4", "__MACOSX/d.wav", "notes.doc", "z/e.wac")
    touch(tmp_path, "drive/f.caf", "elsewhere/g.wav")
    links = {"linked": "../drive", "again": "z", "z/loop": "..", "up": "..", "unplugged": "../nowhere"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    (tmp_path / "drive/back").symlink_to(folder)
    found = [path.relative_to(folder).as_posix() for path in find_audio(folder)]
    assert found == ["b.mp4", "c.w64", "linked/f.caf", "z/a.M4A"]
    assert "passed over 3 files" in caplog.text
    assert all(name in caplog.text for name in ("notes.doc", "z/e.wac", "unplugged"))


def test_a_video_gives_way_to_the_audio_that_was_made_from_it(tmp_path, caplog):
    touch(tmp_path, "dawn.mp4", "dawn.wav", "dusk.m4a")
    audio = AudioFolder(tmp_path)
    assert (audio.find("dawn", ""), audio.find("dusk", "")) == (tmp_path / "dawn.wav", tmp_path / "dusk.m4a")
    assert "dawn.mp4" in caplog.text


def test_namesakes_on_two_windows_drives_are_told_apart():
    paths = [PureWindowsPath(path) for path in (r"E:\cards\a\1.wav", r"E:\cards\b\1.wav", r"F:\1.wav")]
    assert below_common_folder(paths[:2]) == ["a/1.wav", "b/1.wav"]
    assert below_common_folder(paths) == ["E/cards/a/1.wav", "E/cards/b/1.wav", "F/1.wav"]
