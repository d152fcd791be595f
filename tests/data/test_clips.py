from conftest import clips_of, write_tone


def strong_corpus(folder, rows, files=None, extra=""):
    for name, seconds in (files or {"a.wav": 2}).items():
        write_tone(folder / "audio" / name, seconds)
    (folder / "strong.tsv").write_text("filename\tonset\toffset\tevent_label\n" + rows)
    (folder / "data.yaml").write_text(
        f"data: {{strong_folder: audio, strong_tsv: strong.tsv, audio_max_len: 2{extra}}}"
    )
    return folder / "data.yaml"


def test_a_long_recording_is_cut_with_its_labels_and_padding_is_marked(tmp_path):
    clips = clips_of(strong_corpus(tmp_path, "a.wav\t1.6\t2.4\tDog\na.wav\t4.4\t5.1\tCat\n", {"a.wav": 5}))
    batch = clips[[0, 1, 2]]
    cat, dog = batch.strong.flatten(0, 1).T
    assert dog.nonzero().flatten().tolist() == list(range(40, 60))
    assert cat.nonzero().flatten().tolist() == list(range(110, 125))
    assert batch.weak.tolist() == [[0, 1], [0, 1], [1, 0]]
    assert batch.valid.sum(1).tolist() == [50, 50, 25]
    assert not batch.audio[2, 16_000:].any()


def test_rows_say_which_labels_they_have(data_file):
    clips = clips_of(data_file)
    batch = clips[[clips.positions[name][0] for name in ("unlabeled", "strong", "weak")]]
    assert batch.has_strong.tolist() == [False, True, False]
    assert batch.has_weak.tolist() == [False, True, True]
    assert batch.weak[2].sum() == len(clips.clips[clips.positions["weak"][0]].recording.tags)
