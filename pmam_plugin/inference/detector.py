"""A model with its decoding, post-processing and thresholds."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pmam_plugin.config.settings import DecodeSettings
from pmam_plugin.data.audio import Converter, stream_audio
from pmam_plugin.data.labels import Event
from pmam_plugin.errors import InputError, suggestion
from pmam_plugin.evaluation.postprocess import Filter, postprocess
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.files import read_versioned, write_json
from pmam_plugin.hardware import autocast, default_device
from pmam_plugin.inference.windows import Stitcher, Window, Windower
from pmam_plugin.models.pmam import Pmam
from pmam_plugin.models.pooling import linear_softmax, resample_time
from pmam_plugin.models.storage import DESCRIPTION, WEIGHTS, load_model, save_model

DETECTOR_FORMAT = 1
DETECTOR_FILE = "detector.json"
Audio = str | Path | np.ndarray


def model_folder(path: Path) -> Path:
    """`path` is a model's folder, its weights file, or the run that holds it."""
    for folder in (path / "model", path, *([path.parent] if path.name == WEIGHTS else [])):
        if (folder / DESCRIPTION).is_file():
            return folder
    raise InputError(f"{path}: neither a finished run nor a model folder (RUN/model).")


def decode(logits: Tensor, valid: Tensor, settings: DecodeSettings) -> Tensor:
    scores = (logits / settings.temperature).sigmoid()
    return scores * linear_softmax(scores, valid)[:, None] if settings.clip_gating else scores


def _on_grid(embeddings: np.ndarray, start: int, frames: int) -> Tensor:
    """A recording may be a little longer than its stored embeddings, whose last frame then stands in."""
    return resample_time(torch.from_numpy(embeddings)[None], frames)[
        :, (torch.arange(frames) + start).clamp_max(frames - 1)
    ]


class Postprocessing(NamedTuple):
    """One method's filter and threshold for each class."""

    filters: dict[str, Filter]
    thresholds: dict[str, float]


class _Job(NamedTuple):
    """A recording on its way through the model."""

    windower: Windower
    stitcher: Stitcher
    frames: list[np.ndarray]


@dataclass(eq=False)
class Detector:
    model: Pmam
    decode: DecodeSettings = field(default_factory=DecodeSettings)
    postprocessing: dict[str, Postprocessing] = field(default_factory=dict)  # the first is the default
    precision: str = "auto"
    batch_size: int = 8

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device | None = None, precision: str = "auto") -> "Detector":
        folder = model_folder(Path(path))
        model = load_model(folder).to(device or default_device()).eval()
        saved = read_versioned(folder / DETECTOR_FILE, DETECTOR_FORMAT)
        postprocessing = {
            method: Postprocessing(
                {name: Filter(entry["method"], entry["parameters"]) for name, entry in by_class.items()},
                {name: entry["threshold"] for name, entry in by_class.items()},
            )
            for method, by_class in saved["postprocessing"].items()
        }
        return cls(model, DecodeSettings(**saved["decode"]), postprocessing, precision)

    def save(self, folder: Path) -> None:
        save_model(self.model, folder)
        postprocessing = {
            method: {name: {**filters[name]._asdict(), "threshold": thresholds[name]} for name in self.classes}
            for method, (filters, thresholds) in self.postprocessing.items()
        }
        content = {"format": DETECTOR_FORMAT, "decode": self.decode.model_dump(), "postprocessing": postprocessing}
        write_json(folder / DETECTOR_FILE, content)

    @property
    def classes(self) -> tuple[str, ...]:
        return self.model.classes

    @property
    def sample_rate(self) -> int:
        return self.model.trunk.grid.sample_rate

    def scores(self, audio: Audio, sample_rate: int | None = None) -> Scores:
        """Raw scores for a file, or for a float array `[N]` or `[N,channels]` with its `sample_rate`."""
        if not isinstance(audio, np.ndarray):
            return next(self.score_streams([stream_audio(Path(audio), self.sample_rate)]))
        if sample_rate is None:
            raise InputError("An array of audio needs its sample_rate.")
        return next(self.score_streams([[Converter(sample_rate, self.sample_rate)(audio, last=True)]]))

    def postprocess(self, raw: Scores, method: str | None = None) -> Scores:
        return postprocess(raw, self.chosen(method).filters)

    def events(self, audio: Audio, sample_rate: int | None = None, method: str | None = None) -> list[Event]:
        return self.postprocess(self.scores(audio, sample_rate), method).events(self.chosen(method).thresholds)

    def chosen(self, method: str | None = None) -> Postprocessing:
        method = method or next(iter(self.postprocessing))
        if method not in self.postprocessing:
            raise InputError(f"This model has no '{method}' post-processing. {suggestion(method, self.postprocessing)}")
        return self.postprocessing[method]

    def score_streams(
        self, recordings: Iterable[Iterable[np.ndarray]], embeddings: Iterator[np.ndarray] | None = None
    ) -> Iterator[Scores]:
        """Raw scores for each recording, given as chunks of mono audio at `sample_rate`. Windows share batches."""
        grid = self.model.trunk.grid
        queue: list[tuple[_Job, Window]] = []
        read: deque[_Job] = deque()

        def work_off(leave: int) -> Iterator[Scores]:
            while len(queue) > leave:
                batch, queue[:] = queue[: self.batch_size], queue[self.batch_size :]
                for (job, window), scores in zip(batch, self.score_windows([w for _, w in batch]), strict=True):
                    job.frames.append(job.stitcher.add(window.start, scores))
            while read and not (queue and queue[0][0] is read[0]):
                job = read.popleft()
                values = np.concatenate([*job.frames, job.stitcher.finish()])
                yield Scores(grid.boundaries(job.windower.samples), values, self.classes)

        for chunks in recordings:
            current = _Job(
                Windower(grid, next(embeddings) if embeddings else None), Stitcher(grid, len(self.classes)), []
            )
            for chunk in chunks:
                queue += [(current, window) for window in current.windower.push(chunk)]
                yield from work_off(self.batch_size - 1)
            if not current.windower.samples:
                raise InputError("The audio is empty.")
            queue += [(current, window) for window in current.windower.finish()]
            read.append(current)
        yield from work_off(0)

    @torch.no_grad()
    def score_windows(self, windows: list[Window]) -> list[np.ndarray]:
        """Scores `[frames,C]` for each window, without its padding."""
        grid, device = self.model.trunk.grid, next(self.model.parameters()).device
        padded = zip(*(grid.pad(window.audio) for window in windows), strict=True)
        audio, valid = (torch.from_numpy(np.stack(rows)).to(device) for rows in padded)
        stored = [_on_grid(w.embeddings, w.start, grid.frames) for w in windows if w.embeddings is not None]
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        with autocast(self.precision, device):
            logits = self.model.detect(audio, valid, torch.cat(stored).to(device) if stored else None)
        for module, mode in modes.items():  # a phase may have frozen only some parts
            module.training = mode
        scores = decode(logits, valid, self.decode)
        return [row[:length] for row, length in zip(scores.cpu().numpy(), valid.sum(1).tolist(), strict=True)]
