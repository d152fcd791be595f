"""One recording's events, for other programs."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from pmam_plugin.audio.decoding import audio_header, stream_audio
from pmam_plugin.corpus.events import Event
from pmam_plugin.corpus.tables import write_table
from pmam_plugin.files import replacing

RAVEN_COLUMNS = (
    "Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)", "Begin File",
    "Annotation", "Score",
)  # fmt: skip
PLOT_RATE = 16_000


def write_audacity(path: Path, audio: Path, events: Sequence[Event]) -> None:
    write_table(path, None, [(f"{event.onset:.6f}", f"{event.offset:.6f}", event.label) for event in events])


def write_raven(path: Path, audio: Path, events: Sequence[Event]) -> None:
    """Events have no frequency range, so selections span the whole band."""
    highest = audio_header(audio).sample_rate / 2
    rows = [
        (
            number,
            "Spectrogram 1",
            1,
            round(e.onset, 6),
            round(e.offset, 6),
            0.0,
            highest,
            audio.name,
            e.label,
            round(e.confidence, 4),
        )
        for number, e in enumerate(events, 1)
    ]
    write_table(path, RAVEN_COLUMNS, rows)


def write_plot(path: Path, audio: Path, events: Sequence[Event]) -> None:
    from pmam_plugin.report import figures

    seconds = audio_header(audio).duration
    decibels = figures.overview_spectrogram(stream_audio(audio, PLOT_RATE), round(seconds * PLOT_RATE))
    with replacing(path) as draft, warnings.catch_warnings(action="ignore"):  # of letters that the font lacks
        figures.timeline(audio.name, decibels, PLOT_RATE, seconds, {"Detected": events}).savefig(
            draft, format="png", dpi=120
        )


# By name, which is also the folder's: the suffix of the files, and what writes them.
FORMATS: dict[str, tuple[str, Callable[[Path, Path, Sequence[Event]], None]]] = {
    "audacity": (".txt", write_audacity),
    "raven": (".selections.txt", write_raven),
    "plots": (".png", write_plot),
}
