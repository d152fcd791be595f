from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import GRID, clips_of
from tones import tone_corpus

from pmam_plugin.config.run_settings import MixtureSettings
from pmam_plugin.data.crops import Crop, Crops, MelScale, mix, shift_pitch
from pmam_plugin.models.backbones.efficientnet import BandMel
from pmam_plugin.models.front_ends import Band

PITCHES = {"high": 4000, "low": 800}
FRONT_END = BandMel(GRID.sample_rate, GRID.hop, 1024, 48, Band(100, 8000))
SCALE = MelScale(FRONT_END, FRONT_END.per_db, FRONT_END.centres.numpy())


def crops_of(clips, speed=1.2):
    return Crops(clips, clips.positions, SCALE, MixtureSettings(speed=speed, equaliser_db=0), seed=0)


@pytest.mark.parametrize("events", [1, 12], ids=["shorter than a clip", "longer"])
def test_targets_stay_with_their_sounds(tmp_path, events):
    crops = crops_of(clips_of(tone_corpus(tmp_path, PITCHES, 0.24, 16_000, events=events)))
    batch = crops[range(60)]
    for column, pitch in enumerate(PITCHES.values()):
        near = torch.from_numpy(np.abs(np.log(SCALE.centres / pitch)) < 0.3)
        sounding = batch.mel[..., near].amax(2) > batch.mel.median(2).values + 15 * SCALE.per_db
        labelled = batch.strong[..., column] > 0
        # The window reaches into the neighbouring frames.
        widened = torch.nn.functional.max_pool1d(labelled.float(), 5, 1, 2) > 0
        assert sounding[labelled].float().mean() > 0.9
        assert sounding[~widened & batch.valid].float().mean() < 0.01
    assert torch.equal(batch.weak, batch.strong.amax(1))
    assert batch.valid.all() == (events > 1)


def test_a_rare_class_is_drawn_as_often_as_a_common_one(tmp_path):
    clips = clips_of(tone_corpus(tmp_path, PITCHES, 0.24, 16_000, counts={"strong": 12}, events=12))
    split = clips.corpus.splits["strong"]
    one_low = [
        replace(split.recordings[0], events=tuple(e for e in split.recordings[0].events if e.label == "low")[:1])
    ]
    only_high = [replace(r, events=tuple(e for e in r.events if e.label == "high")) for r in split.recordings[1:]]
    corpus = replace(clips.corpus, splits={"strong": replace(split, recordings=(*one_low, *only_high))})
    high, low = crops_of(replace(clips, corpus=corpus))[range(200)].weak.mean(0)
    assert 0.4 < low < high < 0.8


def test_what_was_not_judged_stays_out_of_the_loss(tmp_path):
    clips = clips_of(tone_corpus(tmp_path, PITCHES, 0.24, 16_000, counts={"strong": 4}, events=12))
    split = clips.corpus.splits["strong"]
    hidden = [
        replace(
            r,
            events=tuple(e for e in r.events if e.label == "high"),
            unjudged=tuple((e.onset - 0.1, e.offset + 0.1) for e in r.events if e.label == "low"),
        )
        for r in split.recordings
    ]
    corpus = replace(clips.corpus, splits={"strong": replace(split, recordings=tuple(hidden))})
    batch = crops_of(replace(clips, corpus=corpus))[range(60)]
    near = torch.from_numpy(np.abs(np.log(SCALE.centres / PITCHES["low"])) < 0.3)
    sounding = batch.mel[..., near].amax(2) > batch.mel.median(2).values + 20 * SCALE.per_db
    assert sounding.sum() > 100
    assert not batch.judged[..., 1][sounding].any()
    assert batch.judged.mean() > 0.5


def test_a_crop_follows_from_its_position_alone(data_file):
    crops = crops_of(clips_of(data_file))
    positions = [pool[3] for pool in crops.positions.values()]
    together = crops[positions]
    assert torch.equal(together.mel[1], crops_of(clips_of(data_file))[positions[1:2]].mel[0])
    assert not torch.equal(together.mel[:1], crops[[positions[0] + 1]].mel)
    kinds = dict(
        zip(crops.positions, zip(together.has_strong.tolist(), together.has_weak.tolist(), strict=True), strict=True)
    )
    assert kinds == {"strong": (True, True), "synth": (True, True), "weak": (False, True), "unlabeled": (False, False)}


def test_mixing_powers_is_mixing_the_sounds(data_file):
    first, second = (clips_of(data_file)[[position]] for position in (0, 1))
    noises = torch.randn(2, 1, GRID.samples)
    mixed = mix(Crop(first, SCALE.power_of(noises[0])), Crop(second, SCALE.power_of(50 * noises[1])), 6)
    expected = FRONT_END(noises[0] + 10 ** (6 / 20) * noises[1])
    assert SCALE.mel_of(mixed.power).exp().mean().item() == pytest.approx(expected.exp().mean().item(), rel=0.06)
    assert torch.equal(mixed.row.strong, first.strong.maximum(second.strong))


@pytest.mark.parametrize("factor", [0.8, 1.25])
def test_shifting_the_bands_is_shifting_the_tone(factor):
    def power_of(pitch):
        return SCALE.power_of(torch.sin(2 * torch.pi * pitch * torch.arange(8000) / 16_000)[None])[0, 5]

    assert shift_pitch(power_of(2000), SCALE.centres, factor).argmax() == power_of(2000 * factor).argmax()


def test_digital_silence_does_not_make_a_partner_louder(data_file):
    row = clips_of(data_file)[[0]]
    noises = torch.randn(2, 1, GRID.samples)
    noises[1, :, GRID.samples // 2 :] = 0
    first, second = (Crop(row, SCALE.power_of(noise)) for noise in noises)
    assert mix(first, second, 0).power.mean() < 2 * first.power.mean()
