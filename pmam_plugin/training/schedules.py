"""Schedules, as functions of the (fractional) epoch."""

import math

from pmam_plugin.config.settings import HeadPhaseSettings, PhaseSettings


def rate_factor(epoch: float, phase: PhaseSettings) -> float:
    """A linear warm-up, a constant stretch, then exp(-1.5 p^2) as p goes from 0 to 1."""
    warmth = min(epoch / phase.warmup_epochs, 1) if phase.warmup_epochs else 1
    length = min(phase.decay_epochs, phase.epochs)
    progress = max(1 - (phase.epochs - epoch) / length, 0) if length else 0
    return warmth * math.exp(-1.5 * progress**2)


def consistency_weight(epoch: float, phase: HeadPhaseSettings) -> float:
    """The sigmoid ramp is the mean teacher's (Tarvainen and Valpola, 2017)."""
    progress = min(epoch / phase.ramp_epochs, 1) if phase.ramp_epochs else 1
    return phase.consistency * (progress if phase.ramp == "linear" else math.exp(-5 * (1 - progress) ** 2))
