from dataclasses import replace

import torch
from conftest import clips_of, relisted, write_tone

from pmam_plugin.data.clip_arrays import ShardedArrays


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


def partly_judged(folder):
    """Six seconds, of which only the first one and a half were judged. A cat is marked after that."""
    clips = clips_of(strong_corpus(folder, "a.wav\t0.4\t0.8\tDog\na.wav\t2.4\t2.8\tCat\n", {"a.wav": 6}))
    return relisted(clips, "strong", unjudged=((1.6, 6),))


def test_only_a_classs_own_events_are_known_in_an_unjudged_stretch(tmp_path):
    clips = partly_judged(tmp_path)
    batch = clips[[0, 1, 2]]
    cat, dog = batch.judged.flatten(0, 1).T
    assert dog.nonzero().flatten().tolist() == list(range(40))
    assert cat.nonzero().flatten().tolist() == [*range(40), *range(60, 70)]
    assert batch.weak_is_known.tolist() == [[False, True], [True, False], [False, False]]
    assert batch.has_strong.tolist() == batch.has_weak.tolist() == [True, True, False]
    assert clips.positions == {"strong": [0, 1], "unlabeled": [2]}


def test_a_stretch_that_was_annotated_for_one_class_says_nothing_of_the_others(tmp_path):
    rows = "a.wav\t0\t2\tAnnotated\na.wav\t0.4\t0.8\tDog\na.wav\t1\t1.2\tCat\na.wav\t2\t4\tAnnotated: Dog\n"
    batch = clips_of(strong_corpus(tmp_path, rows, {"a.wav": 6}))[[0, 1, 2]]
    assert batch.judged.mean(1).tolist() == [[1, 1], [0, 1], [0, 0]]
    assert batch.has_strong.tolist() == [True, True, False]


def test_any_stretch_is_that_part_of_the_clips_laid_end_to_end(tmp_path):
    clips, pseudo = partly_judged(tmp_path), ShardedArrays(tmp_path, "pseudo")
    pseudo.write([torch.rand(3, 50, 4)], 3)
    clips = clips.with_arrays(pseudo=pseudo)
    whole = clips[[0, 1, 2]]
    for position, offset, frames in [(0, 0, 50), (0, 35, 30), (1, -20, 100), (1, 49, 1), (2, 40, 25)]:
        stretch, start = clips.stretch(position, offset, frames), position * 50 + offset
        inside = min(frames, 150 - start)
        assert stretch.valid[0].tolist() == [True] * inside + [False] * (frames - inside)
        assert torch.equal(stretch.audio[0, : inside * 640], whole.audio.flatten()[start * 640 :][: inside * 640])
        for field in ("strong", "judged", "pseudo"):
            expected = getattr(whole, field).flatten(0, 1)[start : start + inside]
            assert torch.equal(getattr(stretch, field)[0, :inside], expected), field


def test_a_tag_is_doubted_only_where_a_row_is_part_of_its_recording(data_file):
    clips = clips_of(data_file)
    weak = clips.positions["weak"][0]
    assert clips[[weak]].tagged_elsewhere is None
    shares = clips[clips.positions["weak"]].weak.mean(0)
    torch.testing.assert_close(clips.stretch(weak, 0, 25).tagged_elsewhere[0], shares / 2)
    assert not clips.stretch(clips.positions["strong"][0], 0, 25).tagged_elsewhere.any()


def test_offsets_can_be_rounded_up_to_the_frame_that_they_end_in(tmp_path):
    clips = clips_of(strong_corpus(tmp_path, "a.wav\t0.4\t0.81\tDog\n"))
    assert [int(replace(clips, round_offsets_up=up)[[0]].strong.sum()) for up in (False, True)] == [10, 11]
