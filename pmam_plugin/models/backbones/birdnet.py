"""BirdNET 2.4 (Kahl et al., Ecological Informatics 2021) as a frozen encoder, with the weights of its TFLite file."""

import io
import os
import struct
import zipfile
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pmam_plugin.errors import InputError
from pmam_plugin.hardware import full_precision
from pmam_plugin.models.backbones.base import Backbone
from pmam_plugin.models.backbones.inverted_residual import InvertedResidual
from pmam_plugin.models.convert.checkpoints import download_checkpoint
from pmam_plugin.models.front_ends import Band, FrontEnd

PUBLISHED = "https://zenodo.org/records/15050749/files/BirdNET_v2.4_tflite.zip"
PUBLISHED_FILE = "audio-model.tflite"
BANDS, STEM = 96, 24
SPECTROGRAMS = ((2048, 278), (1024, 280))  # each one's window and hop: up to 3 kHz, and from 500 Hz to 15 kHz
STAGES = ((3, 72, 36, 0), (4, 288, 72, 18), (5, 864, 108, 27), (4, 1536, 192, 48))  # blocks, hidden, outputs, squeezed


class BirdnetMel(FrontEnd):
    """Its two spectrograms side by side. Each is the real part of a Fourier transform, in mel bands, to a power."""

    per_db = 0.0  # it is no logarithm, and no augmentation acts on it
    band = Band(0, 15_000)

    def __init__(self) -> None:
        # The hop divides the usual clip, as frames must, and is only close to the spectrograms' own.
        super().__init__(48_000, 375, torch.zeros(0), torch.zeros(0, 2 * BANDS))
        self.kernels = nn.ParameterList(torch.zeros(window, BANDS) for window, _ in SPECTROGRAMS)
        self.exponents, self.scales, self.shifts = (nn.Parameter(torch.ones(2)) for _ in range(3))

    def forward(self, audio: Tensor) -> Tensor:
        with full_precision(audio):
            lowest, highest = audio.float().aminmax(dim=1, keepdim=True)
            audio = 2 * (audio - lowest) / (highest - lowest + 1e-6) - 1
            mels = [audio.unfold(1, *sizes) @ kernel for sizes, kernel in zip(SPECTROGRAMS, self.kernels, strict=True)]
            frames = min(mel.shape[1] for mel in mels)
            both = torch.stack([mel[:, :frames] for mel in mels], 3)
            return (both.square().pow(self.exponents) * self.scales + self.shifts).flatten(2)


class Birdnet(Backbone):
    """The maps of its four stages, each brought to the first one's steps of 47 ms, side by side."""

    licence = (
        "BirdNET's weights are CC BY-NC-SA 4.0 (Kahl et al.), and so is a model that holds them: no commercial use."
    )
    clip_seconds = 3.0
    width = sum(outputs * (BANDS >> number) for number, (_, _, outputs, _) in enumerate(STAGES, 2))

    def __init__(self) -> None:
        super().__init__()
        self.front_end = BirdnetMel()
        self.stem = nn.Conv2d(2, STEM, (4, 8), 2)
        self.merge = nn.Conv2d(2 * STEM, STEM, 1)
        self.stages = nn.ModuleList()
        inputs = STEM
        for blocks, hidden, outputs, squeezed in STAGES:
            shapes = [(inputs, 2), *[(outputs, 1)] * (blocks - 1)]
            stage = [InvertedResidual(width, hidden, outputs, squeezed, 3, stride, False) for width, stride in shapes]
            self.stages.append(nn.Sequential(*stage))
            inputs = outputs
        self.to(memory_format=torch.channels_last)

    @classmethod
    @torch.no_grad()
    def pretrained(cls, weights: str | None, **options: Any) -> Self:
        file = weights or os.environ.get("PMAM_BIRDNET")
        constants = iter(read_constants(Path(file)) if file else download_checkpoint(PUBLISHED, read_constants))
        backbone = cls()
        try:
            backbone._take_front_end(constants)
            for convolution in (module for module in backbone.modules() if isinstance(module, nn.Conv2d)):
                order = (0, 3, 1, 2) if convolution.groups == 1 else (3, 0, 1, 2)
                convolution.load_state_dict({"weight": next(constants).permute(order), "bias": next(constants)})
        except (StopIteration, RuntimeError) as error:
            raise InputError(f"{file}: not BirdNET 2.4's FP32 model ({error!r:.200})") from error
        return backbone

    def _take_front_end(self, constants: Any) -> None:
        mel: Any = self.front_end
        for _ in range(3):  # those of scaling the waveform
            next(constants)
        for number, kernel in enumerate(mel.kernels):
            window, filters, mel.exponents[number] = next(constants), next(constants), next(constants)
            cosines = torch.fft.rfft(torch.diag(window.double())).real
            kernel.copy_((cosines @ filters.double().T).flip(1))
        mel.scales.copy_(next(constants))
        mel.shifts.copy_(next(constants))

    def forward(self, mel: Tensor) -> Tensor:
        picture = mel.unflatten(2, (BANDS, 2)).permute(0, 3, 2, 1)
        maps = self.stem(F.pad(picture, (3, 4, 1, 1)).contiguous(memory_format=torch.channels_last)).relu()
        maps = self.merge(torch.cat([F.max_pool2d(maps, (1, 2)), F.avg_pool2d(maps, (1, 2))], 1))
        stages = []
        for stage in self.stages:
            maps = stage(maps)
            stages.append(maps.permute(0, 3, 2, 1).flatten(2))
        # A stride of two keeps every second step where it was, so step j of stage n lies at the first stage's j 2^n.
        places = torch.arange(stages[0].shape[1], device=mel.device)
        aligned = [stages[0]]
        for number, steps in enumerate(stages[1:], 1):
            between = (places / 2**number).clamp(max=steps.shape[1] - 1)
            weights = (1 - (between[:, None] - places[: steps.shape[1]]).abs()).clamp_min(0)
            aligned.append(weights.to(steps.dtype) @ steps)
        return torch.cat(aligned, 2)


def read_constants(path: Path) -> list[Tensor]:
    """The floating-point constants of a TFLite file, or of the one in the published archive, in order of use."""
    try:
        from ai_edge_litert import schema_py_generated as tflite
    except ImportError as error:
        raise InputError("BirdNET's file needs a reader. Install this package with its [birds] extra.") from error
    try:
        content = path.read_bytes()
        if content.startswith(b"PK"):
            content = zipfile.ZipFile(io.BytesIO(content)).read(PUBLISHED_FILE)
        model = tflite.ModelT.InitFromPackedBuf(content)
        graph = model.subgraphs[0]
        used = [graph.tensors[number] for operator in graph.operators for number in operator.inputs if number >= 0]
        return [
            torch.tensor(np.frombuffer(data, "<f4").reshape(tensor.shape))
            for tensor in used
            if tensor.type == tflite.TensorType.FLOAT32 and (data := model.buffers[tensor.buffer].data) is not None
        ]
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from error
    except (KeyError, IndexError, TypeError, ValueError, struct.error, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: damaged, or not a TFLite file.") from error
