"""Several files through one detector, so that short ones fill batches together."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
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
    update: Update
    finished: bool


class Failure(NamedTuple):
    """A file that cannot be read. Whatever was reported of it before is void."""

    recording: Input
    error: InputError


def detect_in_files(
    engines: Sequence[Engine],
    recordings: Iterable[Input],
    chosen: Postprocessing,
    channel: int | None = None,
    header: Callable[[Path], Header] = audio_header,
) -> Iterator[Progress | Failure]:
    """The files' scores and events, a stretch at a time. One file is finished before the next has any progress."""
    under_way: deque[tuple[Input, Stream]] = deque()
    for recording in recordings:
        try:
            scores = ScoreStream(engines, header(recording.path).sample_rate, recording.path)
            under_way.append((recording, Stream(scores, chosen)))
            for chunk in stream_audio(recording.path, None, channel):
                scores.feed(chunk)
                yield from _progress(under_way)
            scores.feed(NO_AUDIO, last=True)
        except InputError as error:
            if under_way and under_way[-1][0] is recording:
                under_way.pop()
            yield Failure(recording, error)
    for engine in engines:
        engine.flush()
    yield from _progress(under_way)


def _progress(under_way: deque[tuple[Input, Stream]]) -> Iterator[Progress]:
    while under_way:
        recording, stream = under_way[0]
        update = stream.take()
        if stream.finished or len(update.scores.values):
            yield Progress(recording, update, stream.finished)
        if not stream.finished:
            return
        under_way.popleft()
