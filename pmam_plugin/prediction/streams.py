"""Detection chunk by chunk, in memory that does not grow: raw scores, then filtered scores, then events."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pmam_plugin.audio.decoding import Converter
from pmam_plugin.corpus.labels import Event
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.postprocess import Filter, postprocess
from pmam_plugin.evaluation.scores import Scores, average
from pmam_plugin.prediction.scorer import Scorer
from pmam_plugin.prediction.windows import Stitcher, Windower

BLOCK, CONTEXT = 600.0, 60.0  # seconds that are post-processed at a time, and that are seen on either side of them


class Postprocessing(NamedTuple):
    """One method's filter and threshold for each class."""

    filters: dict[str, Filter]
    thresholds: dict[str, float]


class _MemberStream:
    """One network's scores. `held` has those that are final and that the others have not caught up with."""

    def __init__(self, scorer: Scorer, sample_rate: int, origin: object) -> None:
        self.scorer, grid, classes = scorer, scorer.grid, scorer.model.classes
        self.convert = Converter(sample_rate, grid.sample_rate, origin)
        self.windower, self.stitcher = Windower(grid), Stitcher(grid, len(classes))
        self.frames = 0
        self.held = Scores(np.zeros(1), np.zeros((0, len(classes)), np.float32), classes)

    def push(self, chunk: np.ndarray, duration: float | None) -> None:
        """`duration` is the whole recording's, once it has ended."""
        ended, size, grid = duration is not None, self.scorer.windows_at_a_time, self.scorer.grid
        windows = self.windower.push(self.convert(chunk, last=ended)) + (self.windower.finish() if ended else [])
        scored = (s for at in range(0, len(windows), size) for s in self.scorer.score_windows(windows[at : at + size]))
        final = [self.stitcher.add(window.start, scores) for window, scores in zip(windows, scored, strict=True)]
        values = np.concatenate([self.held.values[:0], *final, *([self.stitcher.finish()] if ended else [])])
        edges = np.arange(self.frames, self.frames + len(values) + 1) * grid.hop / grid.sample_rate
        self.frames += len(values)
        self.held = Scores.joined([self.held, Scores(edges, values, self.held.classes)])
        if duration is not None:
            self.held.boundaries[-1] = duration


class ScoreStream:
    """Chunks of audio at any rate in; out, the raw scores that no later audio will change."""

    def __init__(self, scorers: Sequence[Scorer], sample_rate: int, origin: object = "The audio") -> None:
        self.members = [_MemberStream(scorer, sample_rate, origin) for scorer in scorers]
        self.sample_rate, self.origin, self.samples = sample_rate, origin, 0

    def push(self, chunk: np.ndarray, *, last: bool = False) -> Scores:
        self.samples += len(chunk)
        for member in self.members:
            member.push(chunk, self.samples / self.sample_rate if last else None)
        if last and not all(member.frames for member in self.members):
            raise InputError(f"{self.origin}: is empty.")
        stop = self.members[0].held.boundary_before(min(member.held.end for member in self.members))
        ready = [member.held.between(0, stop) for member in self.members]
        for member in self.members:
            member.held = member.held.between(stop, np.inf)
        return average(ready) if len(ready[0].values) else ready[0]


class FilterStream:
    """Post-processes `block` seconds at a time, each with `context` seconds before and after it."""

    def __init__(self, filters: Mapping[str, Filter], block: float = BLOCK, context: float = CONTEXT) -> None:
        self.filters, self.block, self.context = filters, block, context
        self.held: list[Scores] = []
        self.done = 0.0

    def push(self, raw: Scores, *, last: bool = False) -> list[Scores]:
        self.held.append(raw)
        blocks = []
        while raw.end > self.done and (last or raw.end > self.done + self.block + self.context):
            held = Scores.joined(self.held)
            wanted = self.done + self.block
            stop = held.boundary_before(wanted) if held.end > wanted + self.context else held.end
            seen = held.between(
                held.boundary_before(self.done - self.context), held.boundary_before(stop + self.context)
            )
            blocks.append(postprocess({"": seen}, self.filters)[""].between(self.done, stop))
            self.held, self.done = [held.between(held.boundary_before(stop - self.context), np.inf)], stop
        return blocks


def filter_recordings(raw: Mapping[str, Scores], filters: Mapping[str, Filter]) -> dict[str, Scores]:
    """What a `FilterStream` gives for each. Those that fit in one block go through together."""
    short = postprocess({name: scores for name, scores in raw.items() if scores.end <= BLOCK + CONTEXT}, filters)
    return {name: short.get(name) or Scores.joined(FilterStream(filters).push(raw[name], last=True)) for name in raw}


class Update(NamedTuple):
    scores: Scores  # raw, for the frames that have just become final
    events: list[Event]  # those that have just ended; the confidence is the highest score inside


class Stream:
    """Scores and events of one recording, as its audio comes in."""

    def __init__(
        self, scores: ScoreStream, chosen: Postprocessing, block: float = BLOCK, context: float = CONTEXT
    ) -> None:
        self._scores, self._filter = scores, FilterStream(chosen.filters, block, context)
        self._thresholds = chosen.thresholds
        self._open: dict[str, Event] = {}
        self._closed = False

    @property
    def delay(self) -> float:
        """Seconds of audio after an event's end by which it is reported, computing time aside."""
        window = max(member.scorer.grid.samples / member.scorer.grid.sample_rate for member in self._scores.members)
        return window + self._filter.block + self._filter.context + 0.25  # the last covers resampling

    @property
    def ongoing(self) -> list[Event]:
        """Events that have begun and not yet ended."""
        return sorted(self._open.values())

    def push(self, chunk: np.ndarray, *, last: bool = False) -> Update:
        """`chunk` is `[N]` or `[N,channels]`."""
        if self._closed:
            raise InputError("This stream has been finished. Start another.")
        raw, self._closed = self._scores.push(chunk, last=last), last
        events = [event for block in self._filter.push(raw, last=last) for event in self._ended_in(block)]
        if last:
            events, self._open = events + self.ongoing, {}
        return Update(raw, sorted(events))

    def finish(self) -> Update:
        return self.push(np.zeros(0, np.float32), last=True)

    def _ended_in(self, block: Scores) -> list[Event]:
        earlier, self._open, ended = self._open, {}, []
        for event in block.events(self._thresholds):
            peak = float(block.between(event.onset, event.offset).track(event.label).values.max())
            continues = event.label in earlier and earlier[event.label].offset == event.onset
            start = earlier.pop(event.label) if continues else event._replace(confidence=peak)
            whole = start._replace(offset=event.offset, confidence=max(start.confidence, peak))
            if event.offset == block.end:
                self._open[event.label] = whole
            else:
                ended.append(whole)
        return [*earlier.values(), *ended]
