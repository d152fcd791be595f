"""Batched augmentation of log-mel spectrograms."""

import math

import torch
from torch import Tensor

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config.settings import AugmentSettings
from pmam_plugin.data.batch import Batch


class Augmenter:
    """`rearrange` moves sounds and their targets together. `recolour` leaves the targets true as they are."""

    def __init__(self, settings: AugmentSettings, grid: FrameGrid, per_db: float) -> None:
        self.settings, self.grid, self.per_db = settings, grid, per_db

    def rearrange(self, mel: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
        settings = self.settings
        if settings.shift:
            frames = torch.randn(len(mel), device=mel.device) * self.grid.frames_in(settings.shift)
            mel, batch = shift(mel, batch, frames.round().long())
        if settings.mixup and torch.rand(()) < settings.mixup:
            ratio = (
                torch.distributions.Beta(float(settings.mixup_beta[0]), float(settings.mixup_beta[1])).sample().item()
            )
            partners = draw_partners(batch)
            if not settings.mixup_unlabelled:
                partners = partners.where(batch.has_weak, torch.arange(len(mel), device=mel.device))
            if settings.mixup_domain == "log":
                return mixup(mel, batch, partners, ratio)
            per_neper = self.per_db * 20 / math.log(10)
            amplitudes, batch = mixup((mel / per_neper).exp(), batch, partners, ratio)
            mel = amplitudes.log() * per_neper
        return mel, batch

    def recolour(self, mel: Tensor) -> Tensor:
        if self.settings.warp and mel.shape[2] > 1:
            mel = warp_frequency(mel, self.settings.warp)
        if self.settings.filter_db:
            mel = mel + filter_gains(mel, self.settings) * self.per_db
        return mel


def shift(mel: Tensor, batch: Batch, frames: Tensor) -> tuple[Tensor, Batch]:
    """Roll each clip later by its number of `frames[B]`. Nothing leaves the clip, so clip labels stay true."""
    length = batch.valid.shape[1]
    rows = torch.arange(len(mel), device=mel.device)[:, None]
    source = (torch.arange(length, device=mel.device) - frames[:, None]) % length

    def roll(sequence: Tensor) -> Tensor:
        return sequence.unflatten(1, (length, -1))[rows, source].flatten(1, 2)

    return roll(mel), batch.map_sequences(roll)._replace(valid=roll(batch.valid))


def draw_partners(batch: Batch) -> Tensor:
    """For each clip, another with the same kind of labels for the same classes; itself if there is none."""
    kinds = torch.cat([batch.has_strong[:, None], batch.has_weak[:, None], batch.class_mask], 1)
    alike = (kinds[:, None] == kinds[None]).all(2)
    merit = (torch.rand(alike.shape, device=alike.device) + 1).fill_diagonal_(0.5)
    return (merit * alike).argmax(1)


def mixup(mel: Tensor, batch: Batch, partners: Tensor, ratio: float) -> tuple[Tensor, Batch]:
    """Blend the features and every target: `ratio` of each clip and the rest of its partner."""

    def blend(values: Tensor) -> Tensor:
        return values[partners].lerp(values, ratio)

    return blend(mel), batch.map_sequences(blend)._replace(
        valid=batch.valid | batch.valid[partners], weak=blend(batch.weak)
    )


def filter_gains(mel: Tensor, settings: AugmentSettings) -> Tensor:
    """FilterAugment (Nam et al., 2022): gains `[B,1,bins]` in dB, constant or linear within a few random bands."""
    clips, _, bins = mel.shape
    narrowest = min(settings.filter_min_bins, bins)
    bands = min(int(torch.randint(settings.filter_bands[0], settings.filter_bands[1] + 1, ())), bins // narrowest)
    slack = torch.randint(bins - bands * narrowest + 1, (clips, bands - 1), device=mel.device).sort(1).values
    edges = slack + narrowest * torch.arange(1, bands, device=mel.device)
    band_of_bin = (torch.arange(bins, device=mel.device)[:, None] >= edges[:, None]).sum(2)
    gains = mel.new_empty(clips, bands + 1).uniform_(-settings.filter_db, settings.filter_db)
    at_start = gains.gather(1, band_of_bin)
    if settings.filter_shape == "step":
        return at_start[:, None]
    edges = torch.cat([edges.new_zeros(clips, 1), edges, edges.new_full((clips, 1), bins)], 1)
    start, stop = edges.gather(1, band_of_bin), edges.gather(1, band_of_bin + 1)
    along = (torch.arange(bins, device=mel.device, dtype=mel.dtype) - start) / (stop - start)
    return at_start.lerp(gains.gather(1, band_of_bin + 1), along)[:, None]


def warp_frequency(mel: Tensor, amount: float) -> Tensor:
    """Bend each clip's frequency axis along half a sine, by up to `amount` of its height. The ends stay put."""
    clips, _, bins = mel.shape
    axis = torch.linspace(0, 1, bins, device=mel.device)
    source = (axis + mel.new_empty(clips, 1, 1).uniform_(-amount, amount) * (math.pi * axis).sin()) * (bins - 1)
    below = source.long().clamp(0, bins - 2)
    lower, upper = (mel.gather(2, index.expand_as(mel)) for index in (below, below + 1))
    return lower.lerp(upper, source - below)
