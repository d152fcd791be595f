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

    def __init__(self, stock_class: Any, rate: int, cache: Path, *args: Any, **kwargs: Any) -> None:
        self.stock, self.rate, self.cache = stock_class(*args, fs=rate, **kwargs), rate, cache

    def __len__(self) -> int:
        return len(self.stock)

    def __getitem__(self, index: int) -> Any:
        # Swapped for each item, so that it also holds in data workers that were spawned instead of forked.
        with mock.patch.object(
            sys.modules[type(self.stock).__module__], "torchaudio", SimpleNamespace(load=self._load)
        ):
            return self.stock[index]

    def _load(self, path: str) -> tuple[torch.Tensor, int]:
        audio = cached_audio(Path(path), self.rate, self.cache)
        return torch.from_numpy(audio.read(0, audio.samples))[None], self.rate
