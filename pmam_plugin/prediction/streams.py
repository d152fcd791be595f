"""Detection chunk by chunk, in memory that does not grow: raw scores, then filtered scores, then events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pmam_plugin.audio.decoding import Converter, as_samples
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.postprocess import POSTPROCESSORS, Filter, Postprocessing, postprocess
from pmam_plugin.evaluation.scores import Scores, average
from pmam_plugin.labels.events import Event
from pmam_plugin.prediction.scorer import NO_AUDIO
from pmam_plugin.prediction.windows import Engine

BLOCK_SECONDS = 600.0  # post-processed at a time
CONTEXT_SECONDS = 60.0  # seen on either side of them, at least
FEW_CHANNELS = 8  # a chunk with no more columns than this is taken to have time first, however short it is
RESAMPLER_DELAY = 4000  # samples at the lower of its two rates, at most


class ScoreStream:
    """Chunks of one recording at any sample rate in; out, the raw scores that no later audio will change.

    There is one engine for each network of a detector, the one with the finest frames first. Other recordings may
    share them. `origin` names the audio in errors, and `channel` picks one, counted from 1.
    """

    def __init__(
        self, engines: Sequence[Engine], sample_rate: int, origin: object = "The audio", channel: int | None = None
    ) -> None:
        self._engines = engines
        self._weights = [engine.weight for engine in engines if engine.weight] or None
        self._converters = [Converter(sample_rate, engine.grid.sample_rate, origin, channel) for engine in engines]
        self._recordings = [engine.start() for engine in engines]
        self._held = [recording.take() for recording in self._recordings]  # until all networks have come as far
        self._sample_rate = sample_rate
        self._origin = origin
        self._samples = 0
        self._channels = 1
        self._ended = False

    @property
    def finished(self) -> bool:
        """Whether the audio has ended and all of it is scored."""
        return all(recording.finished for recording in self._recordings)

    @property
    def delay(self) -> float:
        """Seconds of audio after a frame by which its score is final."""
        grids = [engine.grid for engine in self._engines]
        window = max(grid.samples / grid.sample_rate for grid in grids)
        return window + RESAMPLER_DELAY / min(self._sample_rate, *(grid.sample_rate for grid in grids))

    def feed(self, chunk: np.ndarray, *, last: bool = False) -> None:
        """Take `chunk[N]` or `chunk[N,channels]`. Its windows wait until their batch is full."""
        if self._ended:
            raise InputError("This stream has been finished. Start another.")
        chunk = as_samples(chunk, self._origin)
        if chunk.ndim == 2:
            if chunk.shape[1] > max(len(chunk), FEW_CHANNELS, self._channels):
                raise InputError(f"{self._origin} has the shape {chunk.shape}. Put time first and the channels last.")
            self._channels = chunk.shape[1]
        for engine, recording, convert in zip(self._engines, self._recordings, self._converters, strict=True):
            engine.feed(recording, convert(chunk, last=last), last=last)
        self._samples += len(chunk)
        self._ended = last
        if last and not all(recording.samples for recording in self._recordings):
            raise InputError(f"{self._origin}: is empty.")

    def flush(self) -> None:
        """Score every window that waits."""
        for engine in self._engines:
            engine.flush()

    def take(self) -> Scores:
        """The networks' combined score, for the frames that have become final since the last call."""
        held = []
        for earlier, recording in zip(self._held, self._recordings, strict=True):
            held.append(Scores.joined([earlier, recording.take()]))
            if recording.finished:  # resampling rounds the end
                held[-1].boundaries[-1] = self._samples / self._sample_rate
        stop = held[0].boundary_before(min(scores.end for scores in held))
        ready = [scores.between(0, stop) for scores in held]
        self._held = [scores.between(stop, np.inf) for scores in held]
        return average(ready, self._weights) if len(ready[0].values) else ready[0]

    def push(self, chunk: np.ndarray, *, last: bool = False) -> Scores:
        """Feed a chunk, and take its scores at once."""
        self.feed(chunk, last=last)
        self.flush()
        return self.take()


@dataclass(eq=False)
class FilterStream:
    """Post-processes scores a block at a time.

    Args:
        filters: By class.
        block: In seconds.
        context: The seconds that are seen before and after a block. By default enough for any of the filters.
        eager: Whether a block takes in all scores that have their context, for filters to which cuts do not matter.
        thresholds: If given, a block lacks the classes that cannot exceed theirs in it.
    """

    filters: Mapping[str, Filter]
    block: float = BLOCK_SECONDS
    context: float = 0.0
    eager: bool = False
    thresholds: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        self.context = self.context or max(CONTEXT_SECONDS, *(chosen.length for chosen in self.filters.values()))
        self.held: list[Scores] = []
        self._done = 0.0

    def push(self, raw: Scores, *, last: bool = False) -> list[Scores]:
        """The blocks that these scores complete."""
        self.held.append(raw)
        blocks = []
        while raw.end > self._done and (last or raw.end > self._done + self.block + self.context):
            blocks.append(self._next_block())
        return blocks

    def _next_block(self) -> Scores:
        held = Scores.joined(self.held)
        start = self._done
        wanted = start + self.block
        if held.end <= wanted + self.context:
            stop = held.end
        else:
            stop = held.boundary_before(held.end - self.context if self.eager else wanted)
        seen = held.between(held.boundary_before(start - self.context), held.boundary_before(stop + self.context))
        self.held = [held.between(held.boundary_before(stop - self.context), np.inf)]
        self._done = stop
        filters = self._worth_applying(seen)
        filtered = postprocess({"": seen}, filters)[""] if filters else seen.only([])
        return filtered.between(start, stop)

    def _worth_applying(self, raw: Scores) -> Mapping[str, Filter]:
        if self.thresholds is None:
            return self.filters
        peaks = dict(zip(raw.classes, raw.values.max(0, initial=0).tolist(), strict=True))
        return {
            name: chosen
            for name, chosen in self.filters.items()
            if peaks[name] >= self.thresholds[name] or not POSTPROCESSORS[chosen.method].never_rises
        }


def filter_recordings(raw: Mapping[str, Scores], filters: Mapping[str, Filter]) -> dict[str, Scores]:
    """What a `FilterStream` gives for each. Those that fit in one block go through together."""
    short = postprocess(
        {name: scores for name, scores in raw.items() if scores.end <= BLOCK_SECONDS + CONTEXT_SECONDS}, filters
    )
    return {name: short.get(name) or Scores.joined(FilterStream(filters).push(raw[name], last=True)) for name in raw}


class Update(NamedTuple):
    """What a stretch of audio has added."""

    scores: Scores  # raw, for the frames that have just become final
    events: list[Event]  # those that have just ended; the confidence is the highest score inside


class Stream:
    """Scores and events of one recording, as its audio comes in. `Detector.stream` makes one."""

    def __init__(
        self,
        scores: ScoreStream,
        chosen: Postprocessing,
        block: float = BLOCK_SECONDS,
        context: float = 0.0,
        eager: bool = False,
    ) -> None:
        self._scores = scores
        self._filter = FilterStream(chosen.filters, block, context, eager, chosen.thresholds)
        self._thresholds = chosen.thresholds
        self._open: dict[str, Event] = {}

    @property
    def delay(self) -> float:
        """Seconds of audio after an event's end by which it is reported, computing time aside."""
        return self._scores.delay + self._filter.block + self._filter.context

    @property
    def finished(self) -> bool:
        """Whether the audio has ended and all of it is scored."""
        return self._scores.finished

    @property
    def ongoing(self) -> list[Event]:
        """Events that have begun and not yet ended."""
        return sorted(self._open.values())

    def push(self, chunk: np.ndarray, *, last: bool = False) -> Update:
        """Take the next audio, and return the scores that have become final and the events that have ended.

        Args:
            chunk: `[N]` or `[N,channels]`, of any length: floats, int16 or int32. Channels first are refused.
            last: whether the recording ends with this chunk.
        """
        self._scores.feed(chunk, last=last)
        self._scores.flush()
        return self.take()

    def finish(self) -> Update:
        """End the recording, and return the rest of its scores and events."""
        return self.push(NO_AUDIO, last=True)

    def take(self) -> Update:
        """What has been scored since the last update, for a caller that feeds the `ScoreStream` itself."""
        raw = self._scores.take()
        blocks = self._filter.push(raw, last=self._scores.finished)
        events = [event for block in blocks for event in self._ended_in(block)]
        if self._scores.finished:
            events += self.ongoing
            self._open = {}
        return Update(raw, sorted(events))

    def _ended_in(self, block: Scores) -> list[Event]:
        earlier = self._open
        self._open = {}
        ended = []
        for event in block.events(self._thresholds):
            peak = block.peak(event)
            whole = event._replace(confidence=peak)
            if event.label in earlier and earlier[event.label].offset == event.onset:
                beginning = earlier.pop(event.label)
                whole = event._replace(onset=beginning.onset, confidence=max(beginning.confidence, peak))
            if event.offset == block.end:
                self._open[event.label] = whole
            else:
                ended.append(whole)
        return [*earlier.values(), *ended]
