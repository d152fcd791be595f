"""The example sounds of `pmam suggest --like`."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from pmam_plugin.audio.decoding import audio_header, read_stretch
from pmam_plugin.audio.finding import Input, name_inputs
from pmam_plugin.errors import InputError
from pmam_plugin.labels.events import Stretch


class Example(NamedTuple):
    """A sound to search for, in mono at its file's own sample rate."""

    recording: Input
    samples: np.ndarray
    sample_rate: int

    def in_noise(self, seconds: float) -> tuple[np.ndarray, Stretch]:
        """At least that much audio with the sound in its middle, and the stretch where it lies.

        A backbone takes a sound relative to its background, so silence around it would make it unlike any recording.
        The noise is white, at the median level of the sound's spectrum.
        """
        length, rate = len(self.samples), self.sample_rate
        level = np.median(np.abs(np.fft.rfft(self.samples, norm="ortho")))
        audio = np.random.default_rng(0).normal(0, level, max(round(seconds * rate), length))
        start = (len(audio) - length) // 2
        audio[start : start + length] = self.samples
        return audio, (start / rate, (start + length) / rate)


def read_examples(like: Path, longest: float, channel: int | None) -> list[Example]:
    """A file, or those in a folder, each of at most `longest` seconds. One that is mono is taken for any `channel`."""
    examples = []
    for recording in name_inputs([like]):
        path = recording.path
        header = audio_header(path)
        if round(header.duration, 2) > round(longest, 2):
            raise InputError(
                f"{path}: lasts {header.duration:.2f} s, and an example must fit in a stretch of {longest:.2f} s. "
                "Cut it down to the sound, or raise --seconds."
            )
        samples = read_stretch(path, 0, header.duration, channel if header.channels > 1 else None)
        if not samples.any():
            raise InputError(f"{path}: is silent, so it cannot be an example.")
        examples.append(Example(recording, samples, header.sample_rate))
    return examples
