"""Batched augmentation of log-mel spectrograms."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config.settings import AugmentSettings
from pmam_plugin.data.batch import Batch
from pmam_plugin.hardware import full_precision


@dataclass(frozen=True)
class Augmenter:
    """Augments batches from `trunk.prepare`."""

    settings: AugmentSettings
    grid: FrameGrid
    per_db: float  # how far the mel rises for one decibel, which its front end knows

    def shift_and_mix(self, batch: Batch) -> Batch:
        """The time shift and mixup, which move the sounds and their targets together."""
        settings = self.settings
        with full_precision(batch.valid):
            if settings.shift:
                frames = torch.randn(len(batch.valid), device=batch.valid.device) * self.grid.frames_in(settings.shift)
                batch = shift(batch, frames.round().long())
            if settings.mixup and torch.rand(()) < settings.mixup:
                batch = self._mix(batch)
        return batch

    def warp_and_filter(self, batch: Batch) -> Batch:
        """The frequency warp and FilterAugment, which change the mel alone."""
        settings = self.settings
        mel = batch.mel
        if mel is None:
            return batch
        with full_precision(mel):
            if settings.warp and settings.warp_shape == "full_sine":
                mel = warp_by_full_sine(mel, float(torch.rand(())) * settings.warp, phase=float(torch.rand(())))
            elif settings.warp:
                mel = warp_by_half_sines(mel, settings.warp)
            if settings.filter_db:
                mel = mel + filter_gains(mel, settings) * self.per_db
        return batch._replace(mel=mel)

    def _mix(self, batch: Batch) -> Batch:
        settings = self.settings
        ratios = torch.distributions.Beta(float(settings.mixup_beta[0]), float(settings.mixup_beta[1]))
        rows = torch.arange(len(batch.valid), device=batch.valid.device)
        ratio: float | Tensor
        if settings.mixup_pairing == "alike":
            ratio = ratios.sample().item()
            partners = draw_partners(batch)
        else:
            groups = label_groups(batch) if settings.mixup_pairing == "groups" else torch.zeros_like(rows)
            ratio = ratios.sample(rows.shape).to(rows.device, non_blocking=True)[groups]
            partners = permute_within(groups)
        if not settings.mixup_unlabelled:
            partners = partners.where(batch.has_weak, rows)
        if settings.mixup_domain == "log" or batch.mel is None:
            return mixup(batch, partners, ratio)
        per_neper = self.per_db * 20 / math.log(10)
        mixed = mixup(batch._replace(mel=(batch.mel / per_neper).exp()), partners, ratio)
        assert mixed.mel is not None
        return mixed._replace(mel=mixed.mel.log() * per_neper)


def shift(batch: Batch, frames: Tensor) -> Batch:
    """Roll each clip later by its number of `frames[B]`. Nothing leaves the clip, so clip labels stay true."""
    clips, length = batch.valid.shape
    rows = torch.arange(clips, device=frames.device)[:, None]
    source = (torch.arange(length, device=frames.device) - frames[:, None]) % length

    def roll(sequence: Tensor) -> Tensor:
        return sequence.unflatten(1, (length, -1))[rows, source].flatten(1, 2)

    return batch.map_sequences(roll)


def label_groups(batch: Batch) -> Tensor:
    """For each clip, the first row with the same kind of labels for the same classes."""
    kinds = torch.cat([batch.has_strong[:, None], batch.has_weak[:, None], batch.class_mask], 1)
    return (kinds[:, None] == kinds[None]).all(2).int().argmax(1)


def draw_partners(batch: Batch) -> Tensor:
    """For each clip, another of its label group; itself if there is none."""
    groups = label_groups(batch)
    alike = groups[:, None] == groups[None]
    priority = (torch.rand(alike.shape, device=alike.device) + 1).fill_diagonal_(0.5)
    return (priority * alike).argmax(1)


def permute_within(groups: Tensor) -> Tensor:
    """A random permutation of the rows, in which each stays within its one of the `groups[B]`."""
    shuffled = (groups + torch.rand(groups.shape, device=groups.device) / 2).argsort()
    return torch.empty_like(groups).scatter_(0, groups.argsort(), shuffled)


def mixup(batch: Batch, partners: Tensor, ratio: float | Tensor) -> Batch:
    """Blend the features and every target: `ratio` (one for all, or `[B]`) of each clip and the rest of its partner."""

    def blend(values: Tensor) -> Tensor:
        if values.dtype == torch.bool:
            return values | values[partners]
        if isinstance(ratio, Tensor):
            return values[partners].lerp(values, ratio.view(-1, *[1] * (values.ndim - 1)).to(values.dtype))
        return values[partners].lerp(values, ratio)

    mixed = batch._replace(judged=None, weak=blend(batch.weak)).map_sequences(blend)
    if batch.tagged_elsewhere is not None:
        mixed = mixed._replace(tagged_elsewhere=blend(batch.tagged_elsewhere))
    if batch.judged is not None:
        # A label is known only if it is in both clips. A clip label of 0 over unjudged frames counts as unknown.
        known = batch.weak_is_known & batch.weak_is_known[partners]
        mixed = mixed._replace(judged=batch.judged.minimum(batch.judged[partners]), weak=mixed.weak * known)
    return mixed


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
    start = edges.gather(1, band_of_bin)
    stop = edges.gather(1, band_of_bin + 1)
    along = (torch.arange(bins, device=mel.device, dtype=mel.dtype) - start) / (stop - start)
    return at_start.lerp(gains.gather(1, band_of_bin + 1), along)[:, None]


def warp_by_half_sines(mel: Tensor, amount: float) -> Tensor:
    """Bend each clip's frequency axis along half a sine, by up to `amount` of its height. The ends stay put."""
    clips, _, bins = mel.shape
    axis = torch.linspace(0, 1, bins, device=mel.device)
    amounts = mel.new_empty(clips, 1, 1).uniform_(-amount, amount)
    return _read_at(mel, (axis + amounts * (math.pi * axis).sin()) * (bins - 1))


def warp_by_full_sine(mel: Tensor, amount: float, phase: float) -> Tensor:
    """Move each band of all clips by `amount` of the axis times a sine, whose `phase` is in turns."""
    bins = np.arange(mel.shape[2])
    moved = bins + len(bins) * amount * np.sin(2 * np.pi * (bins / len(bins) + phase))
    source = torch.from_numpy(np.interp(bins, moved, bins)).to(mel.dtype)
    return _read_at(mel, source.to(mel.device, non_blocking=True))


def _read_at(mel: Tensor, source: Tensor) -> Tensor:
    """The mel at fractional bins, by linear interpolation."""
    below = source.long().clamp(0, mel.shape[2] - 2)
    lower = mel.gather(2, below.expand_as(mel))
    upper = mel.gather(2, (below + 1).expand_as(mel))
    return lower.lerp(upper, source - below)
