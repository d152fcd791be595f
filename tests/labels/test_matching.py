from pmam_plugin.labels.matching import NameIndex


def test_folders_tell_namesakes_apart():
    index = NameIndex(["1.wav", "2024/north/1.wav", "2024/south/1.wav", "2024/south/2.wav", "2025/south/1.flac"])
    assert index.best("1") == ["1.wav"]
    assert index.best("labels/north/1") == index.best("1.wav", near=["north"]) == ["2024/north/1.wav"]
    assert index.best("D:/field/2025/South/1.wav") == ["2025/south/1.flac"]
    assert index.best("south/1") == ["2024/south/1.wav", "2025/south/1.flac"]
    assert index.best("north/2") == index.best("lake/1.wav", is_complete=True) == []
