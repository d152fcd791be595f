"""Waveforms to log-mel spectrograms."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor, nn

from pmam_plugin.hardware import full_precision


def _power(spectrum: Tensor) -> Tensor:
    return spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)


class Band(NamedTuple):
    """A range of frequencies, in hertz."""

    lowest: float
    highest: float


class FrontEnd(nn.Module):
    """`audio[B,N]` to `mel[B,N//hop,bands]`, always in fp32. Subclasses define `compress` and `per_db`.

    `hop` is in samples. `filters` is `[FFT size / 2 + 1, bands]`, and `window` is no longer than the FFT.
    """

    per_db: float  # how far the output rises for one decibel of power
    window: Tensor
    filters: Tensor

    def __init__(self, sample_rate: int, hop: int, window: Tensor, filters: Tensor) -> None:
        super().__init__()
        self.sample_rate = sample_rate
        self.hop = hop
        self.fft_size = 2 * (len(filters) - 1)
        self.bands = filters.shape[1]
        self.register_buffer("window", window, persistent=False)
        self.register_buffer("filters", filters, persistent=False)

    @property
    def band(self) -> Band:
        """Its range: from the FFT bin below the first that its filters weigh to that above the last."""
        used = self.filters.any(1).nonzero()
        bin_width = self.sample_rate / self.fft_size
        return Band(max(int(used[0]) - 1, 0) * bin_width, min((int(used[-1]) + 1) * bin_width, self.sample_rate / 2))

    @property
    def centres(self) -> Tensor:
        """Each band's centre in hertz, `[bands]`. A filter that falls between two FFT bins takes the one before's."""
        frequencies = torch.linspace(0, self.sample_rate / 2, len(self.filters), device=self.filters.device)
        return (frequencies @ self.filters / self.filters.sum(0)).nan_to_num(0).cummax(0).values

    def forward(self, audio: Tensor) -> Tensor:
        return self.through(self.filters, audio)

    def with_random_edges(self, audio: Tensor) -> Tensor:
        """`forward`, with the filterbank's edges drawn at random if the backbone was trained that way."""
        return self(audio)

    def through(self, filters: Tensor, audio: Tensor) -> Tensor:
        """`forward`, with those filters."""
        with full_precision(audio):
            spectrum = self.spectrum(audio.float())[:, : audio.shape[1] // self.hop]
            return self.compress(_power(spectrum) @ filters)

    def spectrum(self, audio: Tensor) -> Tensor:
        """`audio[B,N]` to a complex `[B,frames,bins]`."""
        return torch.stft(audio, self.fft_size, self.hop, len(self.window), self.window, return_complex=True).mT

    def compress(self, power: Tensor) -> Tensor:
        """The bands' power `[B,M,bands]`, on the scale that the backbone takes."""
        raise NotImplementedError

    def scaled(self, mel: Tensor) -> Tensor:
        """A scaling by each clip's own statistics, which follows augmentation. Most front ends have none."""
        return mel


def _kaldi_filters(fft_size: int, sample_rate: int, lowest: float, highest: float) -> Tensor:
    banks, _ = torchaudio.compliance.kaldi.get_mel_banks(128, fft_size, sample_rate, lowest, highest, 100, -500, 1.0)
    return F.pad(banks, (0, 1)).T.contiguous()


class PasstMel(FrontEnd):
    """Peak normalisation, then hear21passt's mel with its augmentations off."""

    per_db = math.log(10) / 10 / 5

    def __init__(self) -> None:
        super().__init__(32_000, 320, torch.hann_window(800, periodic=False), _kaldi_filters(1024, 32_000, 0, 15_000))

    def with_random_edges(self, audio: Tensor) -> Tensor:
        lowest = int(torch.randint(0, 10, ()))
        highest = int(torch.randint(14_001, 16_001, ()))
        return self.with_edges(audio, Band(lowest, highest))

    def with_edges(self, audio: Tensor, band: Band) -> Tensor:
        """`forward`, with a filterbank over that band."""
        filters = _kaldi_filters(self.fft_size, self.sample_rate, band.lowest, band.highest)
        return self.through(filters.to(audio.device, non_blocking=True), audio)

    def spectrum(self, audio: Tensor) -> Tensor:
        audio = audio / audio.abs().amax(1, keepdim=True).clamp_min(1e-10)
        return super().spectrum(audio[:, 1:] - 0.97 * audio[:, :-1])

    def compress(self, power: Tensor) -> Tensor:
        return ((power + 1e-5).log() + 4.5) / 5


class WhisperMel(FrontEnd):
    """Whisper's mel: `audio[B,N]` at 16 kHz to `[B,N//160,bands]`, with a floor 80 dB under the clip's peak."""

    per_db = 1 / 40

    def __init__(self, bands: int = 80) -> None:
        filters = torchaudio.functional.melscale_fbanks(201, 0, 8000, bands, 16_000, "slaney", "slaney")
        super().__init__(16_000, 160, torch.hann_window(400), filters)

    def compress(self, power: Tensor) -> Tensor:
        bels = power.clamp_min(1e-10).log10()
        return (bels.maximum(bels.amax((1, 2), keepdim=True) - 8) + 4) / 4


class AtstMel(FrontEnd):
    """ATST's mel: 64 bands in dB at 16 kHz, with a floor 80 dB under the clip's peak, scaled by AudioSet's range."""

    LOWEST_DB, HIGHEST_DB = -79.6482, 50.6842
    per_db = 2 / (HIGHEST_DB - LOWEST_DB)

    def __init__(self) -> None:
        filters = torchaudio.functional.melscale_fbanks(513, 60, 7800, 64, 16_000)
        super().__init__(16_000, 160, torch.hann_window(1024), filters)

    def compress(self, power: Tensor) -> Tensor:
        decibels = 10 * power.clamp_min(1e-10).log10()
        decibels = decibels.maximum(decibels.amax((1, 2), keepdim=True) - 80).clamp(-50, 80)
        return (decibels - self.LOWEST_DB) * self.per_db - 1


class KaldiMel(FrontEnd):
    """AST's features: Kaldi's filterbank at 16 kHz, batched, and normalised by AudioSet's statistics."""

    MEAN, SPREAD = -4.2677393, 2 * 4.5689974
    PADDING = -MEAN / SPREAD  # AST pads with zeros before it normalises
    per_db = math.log(10) / 10 / SPREAD

    def __init__(self) -> None:
        super().__init__(16_000, 160, torch.hann_window(400, periodic=False), _kaldi_filters(512, 16_000, 20, 8000))

    def forward(self, audio: Tensor) -> Tensor:
        mel = super().forward(audio)  # Kaldi drops the frames that reach past the end
        return F.pad(mel, (0, 0, 0, audio.shape[1] // self.hop - mel.shape[1]), value=self.PADDING)

    def spectrum(self, audio: Tensor) -> Tensor:
        frames = audio.unfold(1, len(self.window), self.hop)
        frames = frames - frames.mean(2, keepdim=True)
        frames = frames - 0.97 * torch.cat([frames[..., :1], frames[..., :-1]], 2)
        return torch.fft.rfft(frames * self.window, self.fft_size)

    def compress(self, power: Tensor) -> Tensor:
        return (power.clamp_min(torch.finfo(torch.float32).eps).log() - self.MEAN) / self.SPREAD


class BeatsMel(KaldiMel):
    """The same filterbank with Kaldi's own window, on 16-bit sample values."""

    MEAN, SPREAD = 15.41663, 2 * 6.55582
    PADDING = 0.0
    per_db = math.log(10) / 10 / SPREAD

    def __init__(self) -> None:
        super().__init__()
        self.window.pow_(0.85)

    def spectrum(self, audio: Tensor) -> Tensor:
        return super().spectrum(audio * 2**15)


class BaselineMel(FrontEnd):
    """The DCASE baseline's mel of amplitudes, in dB: 16 ms hops, 128 ms windows, and 128 bands up to 8 kHz.

    A centred transform gives one frame more than the audio has hops, and the baseline keeps it.
    """

    per_db = 1.0

    def __init__(self, sample_rate: int = 16_000) -> None:
        hop = round(0.016 * sample_rate)
        filters = torchaudio.functional.melscale_fbanks(4 * hop + 1, 0, 8000, 128, sample_rate)
        super().__init__(sample_rate, hop, torch.hamming_window(8 * hop, periodic=False), filters)

    def forward(self, audio: Tensor) -> Tensor:
        with full_precision(audio):
            return 20 * (_power(self.spectrum(audio.float())).sqrt_() @ self.filters).clamp_min(1e-5).log10()

    def scaled(self, mel: Tensor) -> Tensor:
        """Each clip from -1 to 1, as the stock trainer has it. Scaling it again changes nothing."""
        decibels = mel.clamp(-50, 80)
        lowest = decibels.amin((1, 2), keepdim=True)
        highest = decibels.amax((1, 2), keepdim=True)
        return (decibels - lowest) / (highest - lowest + 1e-8) * 2 - 1
