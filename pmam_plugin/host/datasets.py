"""The stock datasets, reading the original audio through our cache at the backbone's rate."""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.utils.data import Dataset

from pmam_plugin.audio.cache import cached_audio


class ConvertedAudio(Dataset[Any]):
    """The stock datasets take every file to be at their own rate, whatever it is."""

    def __init__(
        self, stock_class: Any, sample_rate: int, cache: Path, channel: int | None, *args: Any, **kwargs: Any
    ) -> None:
        self.stock = stock_class(*args, fs=sample_rate, **kwargs)
        self.examples = self.stock.examples
        self.sample_rate = sample_rate
        self.cache = cache
        self.channel = channel

    def __len__(self) -> int:
        return len(self.stock)

    def __getitem__(self, index: int) -> Any:
        # Swapped for each item, so that it also holds in data workers that were spawned instead of forked.
        with mock.patch.object(
            sys.modules[type(self.stock).__module__], "torchaudio", SimpleNamespace(load=self._load)
        ):
            return self.stock[index]

    def _load(self, path: str) -> tuple[torch.Tensor, int]:
        audio = cached_audio(Path(path), self.sample_rate, self.cache, channel=self.channel)
        return torch.from_numpy(audio.read(0, audio.samples))[None], self.sample_rate
