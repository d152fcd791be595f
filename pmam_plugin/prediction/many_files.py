"""Several files through one detector, so that short ones fill batches together."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from pmam_plugin.audio.decoding import audio_header, stream_audio
from pmam_plugin.audio.finding import Input
from pmam_plugin.audio.readers.header import Header
from pmam_plugin.errors import InputError
from pmam_plugin.evaluation.postprocess import Postprocessing
from pmam_plugin.prediction.scorer import NO_AUDIO
from pmam_plugin.prediction.streams import ScoreStream, Stream, Update
from pmam_plugin.prediction.windows import Engine


class Progress(NamedTuple):
    """The next stretch of one file."""

    recording: Input
    header: Header
    update: Update
    finished: bool


class Failure(NamedTuple):
    """A file that cannot be read. Whatever was reported of it before is void."""

    recording: Input
    error: InputError


class _Open(NamedTuple):
    recording: Input
    header: Header
    scores: ScoreStream
    events: Stream


def detect_in_files(
    engines: Sequence[Engine], recordings: Iterable[Input], chosen: Postprocessing, channel: int | None = None
) -> Iterator[Progress | Failure]:
    """The files' scores and events, a stretch at a time. One file is finished before the next has any progress."""
    under_way: deque[_Open] = deque()
    for recording in recordings:
        try:
            header = audio_header(recording.path)
            scores = ScoreStream(engines, header.sample_rate, recording.path)
            under_way.append(_Open(recording, header, scores, Stream(scores, chosen)))
            for chunk in stream_audio(recording.path, None, channel):
                scores.feed(chunk)
                yield from _progress(under_way)
            scores.feed(NO_AUDIO, last=True)
        except InputError as error:
            if under_way and under_way[-1].recording is recording:
                under_way.pop()
            yield Failure(recording, error)
    for engine in engines:
        engine.flush()
    yield from _progress(under_way)


def _progress(under_way: deque[_Open]) -> Iterator[Progress]:
    while under_way and under_way[0].scores.finished:
        done = under_way.popleft()
        yield Progress(done.recording, done.header, done.events.take(), finished=True)
    if under_way:
        update = under_way[0].events.take()
        if len(update.scores.values):
            yield Progress(under_way[0].recording, under_way[0].header, update, finished=False)
