"""Audio that a browser can play, and that people can hear even if the model listens above or below their range."""

import io
import math

import numpy as np
import soundfile
import soxr

from pmam_plugin.report.pages import data_address

AUDIBLE_RATES = (4000, 48_000)  # a model's sample rates whose bands are played as they are
SPED_UP_RATE, SLOWED_RATE = 16_000, 32_000  # about what the others are played at
PEAK = 0.7


def playback_speed(sample_rate: int) -> float:
    """How many times faster than life audio of this sample rate is played. It is a whole number, or one over one."""
    if sample_rate < AUDIBLE_RATES[0]:
        return SPED_UP_RATE // sample_rate
    if sample_rate > AUDIBLE_RATES[1]:
        return 1 / math.ceil(sample_rate / SLOWED_RATE)
    return 1


def playback_note(sample_rate: int) -> str:
    """A sentence for the page, if the speed is not life's."""
    speed = playback_speed(sample_rate)
    change = f"{speed:g} times faster" if speed > 1 else f"{1 / speed:g} times slower"
    return "" if speed == 1 else f"Sounds are played {change}, so that they can be heard."


def playable(audio: np.ndarray, sample_rate: int) -> str:
    """Mono `audio[N]` as the address of an MP3 inside the page, at an even loudness."""
    played_rate = sample_rate * playback_speed(sample_rate)
    mp3_rate = 16_000 if played_rate <= 16_000 else 44_100
    resampled = soxr.resample(audio, played_rate, mp3_rate)
    buffer = io.BytesIO()
    soundfile.write(buffer, resampled * PEAK / np.abs(resampled).max(initial=1e-9), mp3_rate, format="MP3")
    return data_address("audio/mpeg", buffer.getvalue())
