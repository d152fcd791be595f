"""The figures of the pages and of `pmam predict`."""

import io
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta

import matplotlib
import matplotlib.image
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pmam_plugin.labels.events import Event

COLUMNS = 1000  # across a recording of any length
BLUE, ORANGE = "#2563a8", "#e07b1a"
FFT_SIZE = 1024
SHOWN_DECIBELS = 75

# Names are text, even with dollar signs in them.
styled = matplotlib.rc_context(
    {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
)


def overview_spectrogram(
    chunks: Iterable[np.ndarray], samples: int, columns: int = COLUMNS, fft_size: int = FFT_SIZE
) -> np.ndarray:
    """Decibels `[columns,bins]`: one short spectrum for each column, taken as the `samples` of audio stream past."""
    starts = np.linspace(0, samples, columns).astype(int) - fft_size // 2
    frames = np.zeros((columns, fft_size), np.float32)
    passed = 0
    for chunk in chunks:
        places = starts[:, None] + np.arange(fft_size) - passed
        inside = (places >= 0) & (places < len(chunk))
        frames[inside] = chunk[places[inside]]
        passed += len(chunk)
    return 20 * np.log10(np.abs(np.fft.rfft(frames * np.hanning(fft_size))) + 1e-7)


def thumbnail(audio: np.ndarray, marked: Sequence[float] = (), columns: int = 300, fft_size: int = 256) -> bytes:
    """A small spectrogram as a JPEG, with a bar over the part between the two `marked` shares of its length."""
    decibels = overview_spectrogram([audio], len(audio), columns, fft_size).T
    floor, top = np.percentile(decibels, [20, 100])
    if marked:
        first = int(marked[0] * columns)
        decibels[-8:] = floor
        decibels[-5:, first : max(round(marked[1] * columns), first + 1)] = top + 1
    buffer = io.BytesIO()
    matplotlib.image.imsave(buffer, decibels, vmin=floor, vmax=top + 1, cmap="magma", origin="lower", format="jpeg")
    return buffer.getvalue()


@styled
def timeline(
    title: str,
    decibels: np.ndarray,
    sample_rate: int,
    seconds: float,
    events: Mapping[str, Sequence[Event]],
    pseudo: np.ndarray | None = None,
) -> Figure:
    """A spectrogram, pseudo labels `[T,K]` if there are any, and up to two kinds of events, on one time axis."""
    classes = sorted({event.label for listed in events.values() for event in listed})
    heights = [1.5] if pseudo is None else [1.5, 1.5]
    if events:
        heights.append(0.3 * max(len(classes), 1) + 0.2)
    figure = Figure((9, sum(heights) + 0.8), layout="constrained")
    axes = figure.subplots(len(heights), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    axes[0].set_title(title, loc="left")
    extent = (0, seconds, 0, sample_rate / 2000)
    top = decibels.max()
    axes[0].imshow(
        decibels.T, "magma", aspect="auto", origin="lower", extent=extent, vmin=top - SHOWN_DECIBELS, vmax=top
    )
    axes[0].set_ylabel("kHz")
    if pseudo is not None:
        extent = (0, seconds, pseudo.shape[1] + 0.5, 0.5)
        axes[1].imshow(pseudo.T, "Blues", aspect="auto", extent=extent, vmin=0, vmax=1, interpolation="none")
        axes[1].set_ylabel("Prototype")
    if events:
        _event_bars(axes[-1], classes, events)
    if len(events) > 1:
        figure.legend(loc="outside upper right", ncols=2, frameon=False)
    axes[-1].set(xlabel="Seconds", xlim=(0, seconds))
    return figure


def _event_bars(axes: Axes, classes: list[str], events: Mapping[str, Sequence[Event]]) -> None:
    height = 0.8 / len(events)
    for number, ((kind, listed), colour) in enumerate(zip(events.items(), (BLUE, ORANGE), strict=False)):
        axes.broken_barh([], (0, 0), color=colour, label=kind)
        for row, name in enumerate(classes):
            spans = [(event.onset, event.offset - event.onset) for event in listed if event.label == name]
            axes.broken_barh(spans, (row - 0.4 + number * height, height * 0.9), color=colour, linewidth=0.4)
    axes.set_yticks(range(len(classes)), classes)
    axes.set_ylim(max(len(classes), 1) - 0.5, -0.5)


@styled
def correlations(matrix: np.ndarray, rows: Sequence[str]) -> Figure:
    """Prototypes are reordered by the row that they follow best, so that a match shows as a diagonal."""
    order = np.lexsort((-matrix.max(0), matrix.argmax(0)))
    figure = Figure((max(9, 0.13 * len(order) + 2), 0.2 * len(rows) + 0.9), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(matrix[:, order], "RdBu_r", aspect="auto", vmin=-1, vmax=1, interpolation="none")
    axes.set_yticks(range(len(rows)), rows)
    axes.set_xticks(range(len(order)), order + 1, rotation=90 if len(order) > 25 else 0)
    axes.set_xlabel("Prototype")
    figure.colorbar(image, label="Correlation", pad=0.01)
    return figure


@styled
def usage(shares: Sequence[float]) -> Figure:
    """A bar for each prototype's share of the frames."""
    figure = Figure((9, 1.7), layout="constrained")
    axes = figure.subplots()
    numbers = np.arange(1, len(shares) + 1)
    axes.bar(numbers, 100 * np.array(shares), color=BLUE)
    axes.set(
        xlabel="Prototype",
        ylabel="% of frames",
        xticks=numbers[:: len(shares) // 26 + 1],
        xlim=(0.3, len(shares) + 0.7),
    )
    return figure


@styled
def activity(rates: Mapping[tuple[str, datetime], float]) -> Figure:
    """A panel for each site, with days across and hours up. `rates` are by site and hour."""
    sites = sorted({site for site, _ in rates})
    first, last = (extreme(hour for _, hour in rates).date() for extreme in (min, max))
    days = (last - first).days + 1
    grids = {site: np.full((24, days), np.nan, np.float32) for site in sites}
    for (site, hour), rate in rates.items():
        grids[site][hour.hour, (hour.date() - first).days] = rate
    figure = Figure((9, 1.6 * len(sites) + 0.4), layout="constrained")
    panels = figure.subplots(len(sites), sharex=True, squeeze=False)[:, 0]
    options = {"extent": (-0.5, days - 0.5, 0, 24), "vmin": 0, "vmax": max(rates.values()), "interpolation": "none"}
    for axes, site in zip(panels, sites, strict=True):
        image = axes.imshow(grids[site], "viridis", aspect="auto", origin="lower", **options)
        axes.set_title(site, loc="left")
        axes.set(ylabel="Hour", yticks=range(0, 25, 6), facecolor="#e3e6ea")
    ticks = range(0, days, days // 7 + 1)
    panels[-1].set_xticks(ticks, [str(first + timedelta(day)) for day in ticks])
    figure.colorbar(image, ax=panels, label="Detections an hour", pad=0.01, aspect=12 * len(sites))
    return figure


@styled
def psd_roc(rates: np.ndarray, curves: Mapping[str, Mapping[str, np.ndarray]]) -> Figure:
    """`curves` holds effective true positive rates at `rates`, by method and system."""
    figure = Figure((9, 3.8), layout="constrained")
    systems = list(dict.fromkeys(system for by_system in curves.values() for system in by_system))
    panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    lines = {}
    for axes, (method, by_system) in zip(panels, curves.items(), strict=True):
        for system, curve in by_system.items():
            number = systems.index(system)
            (lines[system],) = axes.step(rates, curve, "-" if number < 10 else "--", where="post", color=f"C{number}")
        axes.set(title=method, xlabel="False positives an hour", xlim=(0, rates[-1]), ylim=(0, 1))
    panels[0].set_ylabel("Effective true positive rate")
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=4, frameon=False)
    return figure
