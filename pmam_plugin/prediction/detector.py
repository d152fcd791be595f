"""One model or an ensemble, with its post-processing and thresholds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from pmam_plugin.audio.decoding import BLOCK, as_samples, audio_header, stream_audio
from pmam_plugin.audio.finding import name_inputs
from pmam_plugin.config.decoding_settings import DecodeSettings
from pmam_plugin.corpus.labels import Event
from pmam_plugin.errors import InputError, some_of, suggestion
from pmam_plugin.evaluation.postprocess import Filter
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.files import describing, read_versioned, write_json
from pmam_plugin.hardware import choose_device, reuse_freed_memory
from pmam_plugin.models.storage import WEIGHTS, load_model, save_model
from pmam_plugin.prediction.scorer import Scorer
from pmam_plugin.prediction.streams import Postprocessing, ScoreStream, Stream, Update, filter_recordings

DETECTOR_FORMAT = 1
DETECTOR_FILE = "detector.json"
LIVE_BLOCK = 0.5  # seconds
Audio = str | Path | np.ndarray


def model_folder(path: Path) -> Path:
    """`path` is a model's folder, its weights file, or the run that holds it."""
    for folder in (path / "model", path, *([path.parent] if path.name == WEIGHTS else [])):
        if (folder / DETECTOR_FILE).is_file():
            return folder
    raise InputError(f"{path}: neither a run that has finished fine-tuning nor a model folder (RUN/model).")


def _member_folders(folder: Path, count: int) -> list[Path]:
    return [folder] if count == 1 else [folder / f"member-{number + 1}" for number in range(count)]


@dataclass(eq=False)
class Detector:
    """The raw scores of several members are averaged, on the finest of their frame grids."""

    members: Sequence[Scorer]
    postprocessing: dict[str, Postprocessing] = field(default_factory=dict)  # the first is the default

    def __post_init__(self) -> None:
        self.members = sorted(self.members, key=lambda member: member.grid.hop / member.grid.sample_rate)
        for member in self.members:
            if differing := set(member.model.classes) ^ set(self.classes):
                raise InputError(
                    f"The models must have the same classes, but only some know {some_of(sorted(differing))}."
                )

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device | None = None, precision: str = "auto") -> "Detector":
        folder, device = model_folder(Path(path)), choose_device(device)
        if device.type == "cpu":
            reuse_freed_memory()
        saved = read_versioned(folder / DETECTOR_FILE, DETECTOR_FORMAT)
        with describing(folder / DETECTOR_FILE):
            decodings = [DecodeSettings(**decoding) for decoding in saved["members"]]
            postprocessing = {
                method: Postprocessing(
                    {name: Filter(entry["method"], entry["parameters"]) for name, entry in by_class.items()},
                    {name: entry["threshold"] for name, entry in by_class.items()},
                )
                for method, by_class in saved["postprocessing"].items()
            }
        members = [
            Scorer(load_model(member).to(device).eval(), decoding, precision)
            for member, decoding in zip(_member_folders(folder, len(decodings)), decodings, strict=True)
        ]
        return cls(members, postprocessing)

    def save(self, folder: Path) -> None:
        for member, target in zip(self.members, _member_folders(folder, len(self.members)), strict=True):
            save_model(member.model, target)
        postprocessing = {
            method: {name: {**filters[name]._asdict(), "threshold": thresholds[name]} for name in self.classes}
            for method, (filters, thresholds) in self.postprocessing.items()
        }
        members = [member.decode.model_dump() for member in self.members]
        write_json(
            folder / DETECTOR_FILE, {"format": DETECTOR_FORMAT, "members": members, "postprocessing": postprocessing}
        )

    @property
    def classes(self) -> tuple[str, ...]:
        return self.members[0].model.classes

    def chosen(self, method: str | None = None) -> Postprocessing:
        method = method or next(iter(self.postprocessing))
        if method not in self.postprocessing:
            raise InputError(f"This model has no '{method}' post-processing. {suggestion(method, self.postprocessing)}")
        return self.postprocessing[method]

    def require_backbones(self) -> None:
        if any(member.model.trunk.backbone.reads_files for member in self.members):
            raise InputError(
                "This model reads stored embeddings, so it scores only the splits of a data file. For any audio, "
                "train with a backbone, such as model.backbone.name=beats."
            )

    def scores(self, audio: Audio, sample_rate: int | None = None) -> Scores:
        """Raw scores for a file, or for an array `[N]` or `[N,channels]` with its `sample_rate`."""
        stream, chunks = self._open(audio, sample_rate)
        return Scores.joined([*map(stream.push, chunks), stream.push(np.zeros(0, np.float32), last=True)])

    def postprocess(self, raw: Scores, method: str | None = None) -> Scores:
        return filter_recordings({"": raw}, self.chosen(method).filters)[""]

    def events(self, audio: Audio, sample_rate: int | None = None, method: str | None = None) -> list[Event]:
        return sorted(event for update in self.updates(audio, sample_rate, method) for event in update.events)

    def predict(self, *inputs: str | Path, method: str | None = None) -> dict[str, list[Event]]:
        """The events in each of these files, and in each audio file in these folders."""
        return {found.name: self.events(found.path, method=method) for found in name_inputs(map(Path, inputs))}

    def updates(self, audio: Audio, sample_rate: int | None = None, method: str | None = None) -> Iterator[Update]:
        """Scores and events a stretch at a time, for recordings too long to hold."""
        scores, chunks = self._open(audio, sample_rate)
        stream = Stream(scores, self.chosen(method))
        yield from map(stream.push, chunks)
        yield stream.finish()

    def stream(self, sample_rate: int) -> Stream:
        """For live audio. It uses the median filters, as a cSEBB box has no confidence until it ends."""
        medians = self.chosen("median")
        frame = self.members[0].grid.hop / self.members[0].grid.sample_rate
        context = max(median.parameters["length"] for median in medians.filters.values()) / 2 + 2 * frame
        return Stream(ScoreStream(self.members, sample_rate), medians, max(LIVE_BLOCK, 2 * frame), context)

    def _open(self, audio: Audio, sample_rate: int | None) -> tuple[ScoreStream, Iterable[np.ndarray]]:
        self.require_backbones()
        if isinstance(audio, str | Path):
            return ScoreStream(self.members, audio_header(Path(audio)).rate, audio), stream_audio(Path(audio), None)
        if sample_rate is None:
            raise InputError("An array of audio needs its sample_rate.")
        samples = as_samples(audio)
        if samples.ndim == 2 and samples.shape[1] > samples.shape[0]:
            raise InputError(f"The audio has the shape {samples.shape}. Put time first and the channels last.")
        return ScoreStream(self.members, sample_rate), (
            samples[at : at + BLOCK] for at in range(0, len(samples), BLOCK)
        )
