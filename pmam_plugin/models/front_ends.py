"""Waveforms to log-mel spectrograms."""

import math

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from pmam_plugin.hardware import full_precision


class FrontEnd(nn.Module):
    """`audio[B,N]` to `mel[B,N//hop,bands]`, always in fp32. Subclasses set the filters and the scaling."""

    per_db: float  # how far the output rises for one decibel of power
    window: Tensor
    filters: Tensor

    def __init__(self, sample_rate: int, hop: int, window: Tensor, filters: Tensor) -> None:
        super().__init__()
        self.sample_rate, self.hop = sample_rate, hop
        self.fft_size, self.bands = 2 * (len(filters) - 1), filters.shape[1]
        self.register_buffer("window", window, persistent=False)
        self.register_buffer("filters", filters, persistent=False)

    def forward(self, audio: Tensor) -> Tensor:
        with full_precision(audio):
            prepared = self.prepare(audio.float())
            spectrum = torch.stft(prepared, self.fft_size, self.hop, len(self.window), self.window, return_complex=True)
            spectrum = spectrum.mT[:, : audio.shape[1] // self.hop]
            return self.compress((spectrum.real.square() + spectrum.imag.square()) @ self.filters)

    def prepare(self, audio: Tensor) -> Tensor:
        return audio

    def compress(self, power: Tensor) -> Tensor:
        raise NotImplementedError


class PasstMel(FrontEnd):
    """Peak normalisation, then hear21passt's mel with its augmentations off."""

    per_db = math.log(10) / 10 / 5

    def __init__(self) -> None:
        banks, _ = torchaudio.compliance.kaldi.get_mel_banks(128, 1024, 32_000, 0.0, 15_000, 100.0, -500.0, 1.0)
        super().__init__(32_000, 320, torch.hann_window(800, periodic=False), F.pad(banks, (0, 1)).T.contiguous())

    def prepare(self, audio: Tensor) -> Tensor:
        audio = audio / audio.abs().amax(1, keepdim=True).clamp_min(1e-10)
        return audio[:, 1:] - 0.97 * audio[:, :-1]

    def compress(self, power: Tensor) -> Tensor:
        return ((power + 1e-5).log() + 4.5) / 5


class WhisperMel(FrontEnd):
    """Whisper's mel: 16 kHz, 10 ms frames, and a floor 80 dB under the clip's peak."""

    per_db = 1 / 40

    def __init__(self, bands: int = 80) -> None:
        filters = torchaudio.functional.melscale_fbanks(201, 0, 8000, bands, 16_000, "slaney", "slaney")
        super().__init__(16_000, 160, torch.hann_window(400), filters)

    def compress(self, power: Tensor) -> Tensor:
        bels = power.clamp_min(1e-10).log10()
        return (bels.maximum(bels.amax((1, 2), keepdim=True) - 8) + 4) / 4
