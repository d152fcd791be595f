"""Several channels as one."""

import math

import numpy as np

CANCELLING = 0.3  # share of the channels' power that is left in their sum; unrelated channels keep all of it
MEMORY_SECONDS = 0.5
FEWEST_SAMPLES = 256  # over fewer, unrelated channels can cancel by chance


class Downmix:
    """Averages the channels of consecutive chunks. Where they cancel, as when one is inverted, it takes one alone."""

    def __init__(self, sample_rate: int, channels: int) -> None:
        self.sample_rate = sample_rate
        self.channels = channels
        self._samples = 0
        self._channel_energies = np.zeros(channels)
        self._summed_energy = 0.0

    def __call__(self, chunk: np.ndarray) -> np.ndarray:
        """`[N,channels]` to `[N]`."""
        mono = np.einsum("nc->n", chunk, dtype=np.result_type(chunk, np.float32)) / self.channels
        for start in range(0, len(chunk), self.sample_rate):
            second = slice(start, start + self.sample_rate)
            self._add_energies(chunk[second], mono[second])
            if self._samples >= FEWEST_SAMPLES and self._summed_energy < CANCELLING * self._channel_energies.sum():
                # The first of the loud ones: the loudest could change from second to second, and the sign with it.
                is_loud = self._channel_energies >= self._channel_energies.max() / 2
                mono[second] = chunk[second, is_loud.argmax()]
        return mono

    def _add_energies(self, chunk: np.ndarray, mono: np.ndarray) -> None:
        """Energies are those of the steps between samples, so that offsets and wind do not decide."""
        kept = math.exp(-len(chunk) / (MEMORY_SECONDS * self.sample_rate))
        steps = np.diff(np.ascontiguousarray(chunk.T, np.float32))
        summed_steps = np.diff(mono) * self.channels
        self._samples += len(summed_steps)
        self._channel_energies = kept * self._channel_energies + np.einsum("cn,cn->c", steps, steps)
        self._summed_energy = kept * self._summed_energy + float(np.einsum("n,n->", summed_steps, summed_steps))
