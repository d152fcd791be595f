import pytest
import torch
from conftest import random_batch

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config.settings import AugmentSettings
from pmam_plugin.training.augment import Augmenter, draw_partners, filter_gains, shift, warp_by_half_sines

GRID = FrameGrid(16_000, 640, 50)
OFF = {"shift": 0, "mixup": 0, "filter_db": 0, "warp": 0}


def mel_of(batch):
    """A spectrogram that spells out the targets, four mel frames to a target frame."""
    clip_labels = batch.weak[:, None].expand(-1, GRID.frames, -1)
    return torch.cat([batch.strong, batch.pseudo, clip_labels], 2).repeat_interleave(4, 1)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "changes", [{"shift": 0.9}, {"mixup": 1}, {"shift": 0.9, "mixup": 1}, {"mixup": 1, "mixup_pairing": "batch"}]
)
def test_targets_shift_and_mix_with_the_audio(changes, seed):
    torch.manual_seed(seed)
    batch = random_batch(GRID)
    augment = Augmenter(AugmentSettings(**OFF | changes, mixup_beta=(2, 2)), GRID, 0.025)
    moved = augment.shift_and_mix(batch._replace(mel=mel_of(batch)))
    torch.testing.assert_close(moved.mel, mel_of(moved))
    assert not torch.equal(moved.strong, batch.strong)


def test_padding_shifts_too():
    batch = random_batch(GRID, 1)._replace(valid=torch.arange(50)[None] < 10)
    assert shift(batch, torch.tensor([-3])).valid[0].nonzero().flatten().tolist() == [*range(7), 47, 48, 49]


def test_the_warp_and_the_filter_move_nothing_in_time_and_differ_between_calls():
    augment, mel = Augmenter(AugmentSettings(), GRID, 0.025), torch.zeros(3, 200, 80)
    mel[:, 50:70] = torch.rand(3, 20, 80) + 5
    first, second = (augment.warp_and_filter(random_batch(GRID, 3)._replace(mel=mel)).mel for _ in range(2))
    assert torch.equal(first > 2, mel > 2)
    assert not torch.equal(first, second)


def test_partners_have_the_same_kind_of_labels_for_the_same_classes():
    batch = random_batch(GRID, 10)
    batch.class_mask[9, 0] = False
    for _ in range(10):
        partners = draw_partners(batch)
        assert (partners % 3 == torch.arange(10) % 3).all()
        assert (partners == torch.arange(10)).tolist() == [False] * 9 + [True]
        assert 9 not in partners[:9]


def test_the_step_filter_has_two_to_four_bands_of_four_bins_or_more():
    counts = set()
    for _ in range(30):
        for gains in filter_gains(torch.zeros(4, 1, 20), AugmentSettings())[:, 0]:
            _, widths = gains.unique_consecutive(return_counts=True)
            counts.add(len(widths))
            assert widths.min() >= 4
            assert gains.abs().max() <= 13
    assert counts == {2, 3, 4}


def test_the_warp_is_monotonic_and_within_its_amount():
    bins = torch.arange(101.0).expand(50, 1, 101)
    warped = warp_by_half_sines(bins, 0.02)
    assert (warped.diff() > 0).all()
    assert 1.5 < (warped - bins).abs().max() <= 2.001


def test_the_linear_filter_is_continuous_with_three_to_five_slopes():
    settings = AugmentSettings(filter_shape="linear", filter_db=6, filter_bands=(3, 5), filter_min_bins=6)
    counts = set()
    for _ in range(30):
        for gains in filter_gains(torch.zeros(4, 1, 128, dtype=torch.float64), settings)[:, 0]:
            assert gains.abs().max() <= 6
            assert gains.diff().abs().max() <= 12 / 6
            counts.add(int((gains.diff(n=2).abs() > 1e-5).sum()) + 1)
    assert counts == {3, 4, 5}


def test_the_baselines_mixup_blends_amplitudes_and_embeddings_by_one_draw_and_spares_unlabelled_clips():
    batch = random_batch(GRID)
    batch = batch._replace(embeddings=batch.strong.clone())
    settings = OFF | {"mixup": 1, "mixup_beta": (2, 2), "mixup_domain": "amplitude", "mixup_unlabelled": False}
    batch = batch._replace(mel=20 * (mel_of(batch) + 1).log10())
    moved = Augmenter(AugmentSettings(**settings), GRID, 1).shift_and_mix(batch)
    torch.testing.assert_close(10 ** (moved.mel / 20) - 1, mel_of(moved))
    assert torch.equal(moved.embeddings, moved.strong)
    assert (moved.strong == batch.strong).all(2).all(1).tolist() == (~batch.has_weak).tolist()
