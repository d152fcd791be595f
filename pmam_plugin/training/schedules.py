"""Schedules, as functions of the (fractional) epoch."""

import math

from pmam_plugin.config.settings import HeadPhaseSettings, PhaseSettings


def rate_factor(epoch: float, phase: PhaseSettings) -> float:
    """A warm-up, a constant stretch, then exp(-1.5 p^2) or a quarter of a cosine as p goes from 0 to 1."""
    length = min(phase.decay_epochs, phase.epochs)
    progress = max(1 - (phase.epochs - epoch) / length, 0) if length else 0
    decay = math.exp(-1.5 * progress**2) if phase.decay == "gaussian" else math.cos(progress * math.pi / 2)
    return _ramp(epoch, phase.warmup_epochs, phase.warmup) * decay


def consistency_weight(epoch: float, phase: HeadPhaseSettings) -> float:
    return phase.consistency * _ramp(epoch, phase.ramp_epochs, phase.ramp)


def _ramp(epoch: float, length: float, shape: str) -> float:
    """The sigmoid is the mean teacher's (Tarvainen and Valpola, 2017)."""
    progress = min(epoch / length, 1) if length else 1
    return progress if shape == "linear" else math.exp(-5 * (1 - progress) ** 2)
