from pmam_plugin.audio.finding import AudioFolder, find_audio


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


def test_the_folders_of_a_label_file_tell_namesakes_apart(tmp_path):
    touch(tmp_path, "1.wav", "2024/north/1.wav", "2024/south/1.wav", "2024/south/2.wav", "2025/south/1.wav")
    audio = AudioFolder(tmp_path, any_depth=True)
    assert audio.find("1", "", ["labels"]) == tmp_path / "1.wav"
    assert audio.find("1", "", ["labels", "north"]) == tmp_path / "2024/north/1.wav"
    assert audio.find("1.wav", "", ["labels", "2025", "South"]) == tmp_path / "2025/south/1.wav"
    assert audio.find("2", "", ["labels", "north"]) is None


def test_a_video_gives_way_to_the_audio_that_was_made_from_it(tmp_path, caplog):
    touch(tmp_path, "dawn.mp4", "dawn.wav", "dusk.m4a")
    audio = AudioFolder(tmp_path)
    assert (audio.find("dawn", ""), audio.find("dusk", "")) == (tmp_path / "dawn.wav", tmp_path / "dusk.m4a")
    assert "dawn.mp4" in caplog.text
