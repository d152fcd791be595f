"""Schedules, as functions of the (fractional) epoch."""

import math

from pmam_plugin.config.settings import HeadPhaseSettings, PhaseSettings


def learning_rate_factor(epoch: float, phase: PhaseSettings) -> float:
    """The share of the peak learning rates: a warm-up, a constant stretch, and a decay."""
    warmup = phase.warmup_start + (1 - phase.warmup_start) * _ramp(epoch, phase.warmup_epochs, phase.warmup)
    length = min(phase.decay_epochs, phase.epochs)
    progress = max(1 - (phase.epochs - epoch) / length, 0) if length else 0
    if phase.decay == "cosine":
        return warmup * math.cos(progress * math.pi / 2)
    return warmup * math.exp(-phase.decay_strength * progress**2)


def consistency_weight(epoch: float, phase: HeadPhaseSettings) -> float:
    """The weight of the consistency loss."""
    return phase.consistency * _ramp(epoch, phase.ramp_epochs, phase.ramp)


def _ramp(epoch: float, length: float, shape: str) -> float:
    if epoch >= length:
        return 1.0
    progress = epoch / length
    if shape == "sigmoid":  # the mean teacher's (Tarvainen and Valpola, 2017)
        return math.exp(-5 * (1 - progress) ** 2)
    if shape == "logistic":
        return 1 / (1 + math.exp(5 - 10 * progress))
    return progress
