"""One model or an ensemble, with its post-processing and thresholds."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pmam_plugin.audio.decoding import BLOCK_SAMPLES, as_samples, audio_header, stream_audio
from pmam_plugin.audio.finding import name_inputs
from pmam_plugin.audio.readers.header import Header
from pmam_plugin.config.decoding_settings import DecodeSettings
from pmam_plugin.errors import InputError, some_of, suggestion
from pmam_plugin.evaluation.postprocess import Filter, Postprocessing
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.files import MODEL, describing, fingerprint, read_versioned, write_json
from pmam_plugin.hardware import choose_device, choose_precision
from pmam_plugin.labels.class_names import ClassNames
from pmam_plugin.labels.events import Event
from pmam_plugin.models.backbones.hub import hub_errors
from pmam_plugin.models.storage import WEIGHTS, load_model, save_model, weights_digest
from pmam_plugin.prediction.many_files import Failure, detect_in_files
from pmam_plugin.prediction.published import is_published_name, read_detector
from pmam_plugin.prediction.scorer import NO_AUDIO, Scorer
from pmam_plugin.prediction.streams import ScoreStream, Stream, Update, filter_recordings
from pmam_plugin.prediction.windows import Engine

log = logging.getLogger(__name__)

# 2 added the overlap, and medians of length 0 or with an even window. 3 added the classes' bands and _SINCE_FORMAT_3.
DETECTOR_FORMAT = 3
DETECTOR_FILE = "detector.json"
_SINCE_FORMAT_3 = ("channel", "weights", "undoes_time_expansion")
ENOUGH_OF_BAND = 0.9  # so that 44.1 kHz passes for 48, and a front end's last FFT bin does not count
Audio = str | Path | np.ndarray
_HUB_ADDRESS = re.compile(r"hf:/(?P<model>[^@]+)(?:@(?P<revision>.+))?")  # a Path keeps one of the two slashes


class ClassBand(NamedTuple):
    """Where a class stood out from its background in the training audio, in hertz."""

    lowest: float
    centre: float
    highest: float


def model_folder(path: str | Path) -> Path:
    """The folder with a detector's files, given that folder, its weights file, the run that holds it, or hf://NAME."""
    path = Path(path)
    if address := _HUB_ADDRESS.fullmatch(path.as_posix()):
        return _download(address["model"], address["revision"])
    for folder in (path / MODEL, path.parent if path.name == WEIGHTS else path):
        if (folder / DETECTOR_FILE).is_file():
            return folder
    if is_published_name(path):
        raise InputError(f"{path}: this needs a model's folder. Make one with: pmam convert {path} FOLDER")
    raise InputError(f"{path}: neither a run that has finished fine-tuning nor a model folder (RUN/model).")


def _download(name: str, revision: str | None) -> Path:
    """A model's folder from the Hugging Face Hub, through its cache."""
    from huggingface_hub import snapshot_download

    with hub_errors(f"hf://{name}", "this model", offline="load that folder"):
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=["*.json", "*.yaml", f"*{WEIGHTS}"]))
    if not (folder / DETECTOR_FILE).is_file():
        raise InputError(f"hf://{name}: has no {DETECTOR_FILE}, so it is not the upload of a model folder (RUN/model).")
    return folder


@dataclass(eq=False)
class Detector:
    """Finds sound events in audio of any length, sample rate and number of channels.

    Args:
        members: the networks. The raw scores of several are combined, on the finest of their frame grids.
        postprocessing: each method's filters and thresholds, by its name. The first is the default.
        channel: the only one to listen to, counted from 1. By default the channels are mixed.
        weights: for each member, the power of its scores in their product. Without them, the scores are averaged.
        undoes_time_expansion: whether it takes a file at the true speed that its GUANO metadata gives.
        bands: those of the classes whose training labels showed one.

    Example:
        detector = Detector.load("run")
        for event in detector.events("dawn.flac"):
            print(event.label, event.onset, event.offset, event.confidence)
    """

    members: Sequence[Scorer]
    postprocessing: dict[str, Postprocessing] = field(default_factory=dict)
    channel: int | None = None
    weights: Sequence[float] | None = None
    undoes_time_expansion: bool = True
    bands: Mapping[str, ClassBand] = field(default_factory=dict)
    _rates_warned_of: set[int] = field(default_factory=set, init=False, repr=False)

    def __post_init__(self) -> None:
        finest_first = np.argsort([one.grid.hop / one.grid.sample_rate for one in self.members], kind="stable")
        self.members = [self.members[number] for number in finest_first]
        self.weights = self.weights and [self.weights[number] for number in finest_first]
        if self.channel is not None and self.channel < 1:
            raise InputError(f"Channels are counted from 1, so there is no channel {self.channel}.")
        for member in self.members:
            if differing := set(member.model.classes) ^ set(self.classes):
                raise InputError(
                    f"The models must have the same classes, but only some know {some_of(sorted(differing))}."
                )

    @classmethod
    def load(
        cls,
        path: str | Path,
        device: str | torch.device | None = None,
        precision: str = "auto",
        channel: int | None = None,
    ) -> "Detector":
        """Read a stored detector. It runs no code from the files, and one on disk needs no network connection.

        Args:
            path: a run or its `model` folder; "hf://USER/MODEL", with "@REVISION" if wanted, for such a folder on the
                Hugging Face Hub; or PretrainedSED's "ATST-F_strong_1" or "BEATs_strong_1".
            device: such as "cpu" or "cuda:1". By default a GPU, if there is one.
            precision: fp32, bf16, fp16, or auto for the fastest that the device has.
            channel: the only one to listen to, counted from 1. By default the one that it was trained on, or a mix.
        """
        device = choose_device(device)
        choose_precision(precision, device)  # an unknown one is refused before the weights are read
        stored = Detector(*read_detector(path)) if is_published_name(path) else _read(model_folder(path))
        members = [Scorer(member.model.to(device).eval(), member.decode, precision) for member in stored.members]
        for member in members:
            member.model.trunk.backbone.settle(choose_precision(precision, device))
        return replace(stored, members=members, channel=stored.channel if channel is None else channel)

    def save(self, folder: str | Path) -> None:
        """Write the weights as safetensors and the rest as JSON into `folder`, for `load`."""
        folder = Path(folder)
        for member, target in zip(self.members, _member_folders(folder, len(self.members)), strict=True):
            save_model(member.model, target)
        content = {
            "format": DETECTOR_FORMAT,
            "members": [member.decode.model_dump() for member in self.members],
            "postprocessing": self.describe_postprocessing(),
            **{name: getattr(self, name) for name in _SINCE_FORMAT_3},
            "bands": dict(self.bands),
        }
        write_json(folder / DETECTOR_FILE, content)

    def describe_postprocessing(self) -> dict[str, dict[str, dict[str, Any]]]:
        """By method and class, the filter's `method` and `parameters` and the `threshold`, as JSON can hold them."""
        return {
            method: {
                name: {**chosen.filters[name]._asdict(), "threshold": chosen.thresholds[name]}
                for name in self.classes
                if name in chosen.filters
            }
            for method, chosen in self.postprocessing.items()
        }

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the scores' columns."""
        return self.members[0].model.classes

    def chosen(self, method: str | None = None) -> Postprocessing:
        """The filters and thresholds of `method`; by default, of the one that validated best."""
        if not self.postprocessing:
            raise InputError("This detector has no post-processing, so it gives scores but no events.")
        method = method or next(iter(self.postprocessing))
        if method not in self.postprocessing:
            raise InputError(f"This model has no '{method}' post-processing. {suggestion(method, self.postprocessing)}")
        return self.postprocessing[method]

    def adjusted(
        self, threshold: float | Mapping[str, float] | None = None, classes: Collection[str] | None = None
    ) -> "Detector":
        """The same networks with other thresholds, or reporting fewer classes.

        Args:
            threshold: from 0 to 1; one for all classes, or one for each of some. The others keep their own.
            classes: the only ones to find events of.

        Example:
            detector.adjusted({"Wren": 0.3}, classes=["Wren", "Robin"]).events("dawn.flac")
        """
        if classes is not None and not classes:
            raise InputError("The list of classes is empty.")
        wanted = set(map(self._spelling, self.classes if classes is None else classes))
        if isinstance(threshold, Mapping):
            changed = {self._spelling(name): value for name, value in threshold.items()}
        else:
            changed = {} if threshold is None else dict.fromkeys(self.classes, threshold)
        if outside := [value for value in changed.values() if not 0 <= value <= 1]:
            raise InputError(f"A threshold is between 0 and 1, not {outside[0]:g}.")
        postprocessing = {}
        for method, chosen in self.postprocessing.items():
            filters = {name: one for name, one in chosen.filters.items() if name in wanted}
            thresholds = {name: changed.get(name, chosen.thresholds[name]) for name in filters}
            postprocessing[method] = Postprocessing(filters, thresholds)
        return replace(self, postprocessing=postprocessing)

    def _spelling(self, name: str) -> str:
        if name in self.classes:
            return name
        if known := ClassNames(self.classes).known_as(name):
            return known
        raise InputError(f"This model has no class '{name}'. {suggestion(name, self.classes)}")

    def network_fingerprint(self) -> str:
        """The same for detectors that give the same raw scores, as they have the same weights and decoding."""
        digest = weights_digest(tensor for member in self.members for tensor in member.model.state_dict().values())
        return fingerprint(digest, [member.decode.model_dump() for member in self.members], *self.weights or ())

    def require_backbones(self) -> None:
        """Raise an InputError if a member cannot take audio, as it reads stored embeddings."""
        if any(member.model.trunk.embedding_source == "files" for member in self.members):
            raise InputError(
                "This model reads stored embeddings, so it scores only the splits of a data file. For any audio, "
                "train with a backbone, such as model.backbone.name=beats."
            )

    def engines(self) -> list[Engine]:
        """A new sliding-window engine for each member."""
        self.require_backbones()
        engines = [member.engine() for member in self.members]
        for engine, weight in zip(engines, self.weights or (), strict=False):
            engine.weight = weight
        return engines

    def header(self, path: Path) -> Header:
        """What a file holds, at the speed at which this detector takes it. It warns if the sample rate is too low."""
        header = audio_header(path)
        if not self.undoes_time_expansion:
            factor = header.time_expansion
            rate, duration = header.sample_rate // factor, header.duration * factor
            header = replace(header, sample_rate=rate, duration=duration, time_expansion=1)
        self._warn_of_low_rate(header.sample_rate, path)
        return header

    def unmeasurable(self, sample_rate: int) -> list[str]:
        """The classes that lie mostly above what audio at this sample rate holds. Their events there mean nothing."""
        if self._is_enough(sample_rate):
            return []
        return [name for name, band in self.bands.items() if band.centre > sample_rate / 2]

    def _is_enough(self, sample_rate: int) -> bool:
        return sample_rate / 2 >= ENOUGH_OF_BAND * self._highest_frequency

    @cached_property
    def _highest_frequency(self) -> float:
        return max(member.model.trunk.front_end.band.highest for member in self.members)

    def _warn_of_low_rate(self, sample_rate: int, source: object) -> None:
        """Once for each rate, as a season has thousands of such files."""
        if self._is_enough(sample_rate) or sample_rate in self._rates_warned_of:
            return
        self._rates_warned_of.add(sample_rate)
        classes = self.unmeasurable(sample_rate)
        log.warning(
            "%s holds nothing above %s Hz, and the model reads up to %s Hz. Do not compare counts at this sample rate "
            "with those at another.%s",
            source,
            f"{sample_rate / 2:,.0f}",
            f"{self._highest_frequency:,.0f}",
            f" These classes cannot be measured at it: {some_of(classes, 50)}." if classes else "",
        )

    def scores(self, audio: Audio, sample_rate: int | None = None) -> Scores:
        """The raw frame scores of a whole recording: `values[T,C]` between `boundaries[T+1]`, in seconds.

        Args:
            audio: a file, or an array `[N]` or `[N,channels]` of floats, int16 or int32.
            sample_rate: the array's, in Hz.
        """
        scores, chunks = self._open(audio, sample_rate)
        return Scores.joined([*map(scores.push, chunks), scores.push(NO_AUDIO, last=True)])

    def postprocess(self, raw: Scores, method: str | None = None) -> Scores:
        """Filter what `scores` gave, by "median" or "sebb"; by default, by the method that validated best."""
        return filter_recordings({"": raw}, self.chosen(method).filters)[""]

    def events(self, audio: Audio, sample_rate: int | None = None, method: str | None = None) -> list[Event]:
        """A recording's events in order of onset, each with its highest post-processed score as its confidence.

        Args:
            audio: a file, or an array `[N]` or `[N,channels]` of floats, int16 or int32.
            sample_rate: the array's, in Hz.
            method: "median" or "sebb"; by default, the one that validated best.
        """
        return sorted(event for update in self.updates(audio, sample_rate, method) for event in update.events)

    def predict(self, *inputs: str | Path, method: str | None = None) -> dict[str, list[Event]]:
        """By file name, the events in each of these files, and in each audio file in these folders."""
        recordings = name_inputs(map(Path, inputs))
        events: dict[str, list[Event]] = {recording.name: [] for recording in recordings}
        for step in detect_in_files(self.engines(), recordings, self.chosen(method), self.channel, self.header):
            if isinstance(step, Failure):
                raise step.error
            events[step.recording.name] += step.update.events
        return {name: sorted(found) for name, found in events.items()}

    def updates(self, audio: Audio, sample_rate: int | None = None, method: str | None = None) -> Iterator[Update]:
        """Scores and events a stretch at a time, for recordings too long to hold. Its arguments are as for `events`."""
        scores, chunks = self._open(audio, sample_rate)
        stream = Stream(scores, self.chosen(method))
        yield from map(stream.push, chunks)
        yield stream.finish()

    def stream(self, sample_rate: int) -> Stream:
        """A stream for live audio. It uses the median filters, as a cSEBB box has no confidence until it ends.

        Example:
            stream = detector.stream(sample_rate=48_000)
            for chunk in microphone:
                print(stream.push(chunk).events)
            print(stream.finish().events)
        """
        medians = self.chosen("median")
        frame = self.members[0].grid.hop / self.members[0].grid.sample_rate
        context = max(median.length for median in medians.filters.values()) / 2 + 2 * frame
        scores = ScoreStream(self.engines(), sample_rate, channel=self.channel)
        self._warn_of_low_rate(sample_rate, "The stream")
        return Stream(scores, medians, 2 * frame, context, eager=True)

    def _open(self, audio: Audio, sample_rate: int | None) -> tuple[ScoreStream, Iterable[np.ndarray]]:
        engines = self.engines()
        if isinstance(audio, str | Path):
            path = Path(audio)
            return ScoreStream(engines, self.header(path).sample_rate, path), stream_audio(path, None, self.channel)
        if sample_rate is None:
            raise InputError("An array of audio needs its sample_rate.")
        samples = as_samples(audio)
        chunks = (samples[start : start + BLOCK_SAMPLES] for start in range(0, len(samples), BLOCK_SAMPLES))
        scores = ScoreStream(engines, sample_rate, channel=self.channel)
        self._warn_of_low_rate(sample_rate, "The array")
        return scores, chunks


def _read(folder: Path) -> Detector:
    saved = read_versioned(folder / DETECTOR_FILE, DETECTOR_FORMAT)
    with describing(folder / DETECTOR_FILE):
        decodings = [DecodeSettings(**decoding) for decoding in saved["members"]]
        postprocessing = {method: _from_json(by_class) for method, by_class in saved["postprocessing"].items()}
        later = (
            {name: saved[name] for name in _SINCE_FORMAT_3}
            if saved["format"] >= 3
            else {"undoes_time_expansion": False}
        )
        bands = {name: ClassBand(*band) for name, band in saved.get("bands", {}).items()}
    models = map(load_model, _member_folders(folder, len(decodings)))
    return Detector(list(map(Scorer, models, decodings)), postprocessing, bands=bands, **later)


def _member_folders(folder: Path, count: int) -> list[Path]:
    return [folder] if count == 1 else [folder / f"member-{number + 1}" for number in range(count)]


def _from_json(by_class: dict[str, dict[str, Any]]) -> Postprocessing:
    filters = {name: Filter(entry["method"], entry["parameters"]) for name, entry in by_class.items()}
    return Postprocessing(filters, {name: entry["threshold"] for name, entry in by_class.items()})
