import numpy as np
import pytest
import soundfile
from conftest import shared

from pmam_plugin.audio.cache import cached_audio
from pmam_plugin.corpus.duplicates import audioset_excerpt, find_copies
from pmam_plugin.corpus.load import load_corpus

# By split and name, the seed of the sound.
FILES = {
    "test": {"001.wav": 0, "002.wav": 1, "Y0KarxIguv18_180.000_190.000.wav": 2, "recorder_01_0_10.wav": 3},
    "synth_val": {"v.wav": 4, "again.flac": 0},
    "strong": {
        "001.wav": 5,
        "002.mp3": 1,
        "renamed.ogg": 4,
        "Y0KarxIguv18_185.000_195.000.wav": 6,
        "Y0KarxIguv18_190.000_200.000.wav": 7,
        "recorder_01_0_10.wav": 8,
    },
}


@pytest.mark.parametrize("from_cache", [False, True])
def test_copies_are_found_by_audioset_name_and_by_sound_but_not_by_a_plain_name(tmp_path, from_cache):
    converted = {}
    for split, seeds in FILES.items():
        (tmp_path / split).mkdir()
        for name, seed in seeds.items():
            path = tmp_path / split / name
            soundfile.write(path, np.random.default_rng(seed).normal(0, 0.1, 32_000), 16_000)
            if from_cache:
                converted[path] = cached_audio(path, 8000, tmp_path / "cache")
        (tmp_path / f"{split}.tsv").write_text("file,start,end,label\n" + "".join(f"{n},0,1,Dog\n" for n in seeds))
    keys = ", ".join(f"{split}_folder: {split}, {split}_tsv: {split}.tsv" for split in FILES)
    (tmp_path / "data.yaml").write_text(f"data: {{{keys}}}")
    copies = find_copies(load_corpus(tmp_path / "data.yaml"), converted)
    assert {split: [recording.id for recording in found] for split, found in copies.items()} == {
        "strong": ["002", "Y0KarxIguv18_185.000_195.000", "renamed"],
        "synth_val": ["again"],
    }


def test_a_clip_of_the_public_evaluation_set_is_known_under_its_other_name():
    assert audioset_excerpt("-0Gj8-vB1q4_30_40.wav").overlaps(audioset_excerpt("a/Y-0Gj8-vB1q4_30.000_40.000"))


def test_every_shared_desed_clip_has_a_name_that_proves_it():
    excerpts = [audioset_excerpt(name) for name in (shared("desed") / "also_in_strong.txt").read_text().split()]
    assert sum(excerpt.overlaps(excerpt) for excerpt in excerpts) == 35
