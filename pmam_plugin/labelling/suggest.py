"""`pmam suggest`: from a run and a folder of recordings to the stretches that are most worth labelling."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pmam_plugin.audio.decoding import audio_header, check_channel
from pmam_plugin.audio.finding import name_inputs, without_converted
from pmam_plugin.audio.identity import identify_all
from pmam_plugin.corpus.data_file import corpus_folder
from pmam_plugin.errors import InputError
from pmam_plugin.files import CONFIG, require_empty
from pmam_plugin.kernels.switch import describe_device
from pmam_plugin.labelling.examples import read_examples
from pmam_plugin.labelling.existing_labels import ExistingLabels
from pmam_plugin.labelling.features import FeatureExtractor, pool_of
from pmam_plugin.labelling.output import Suggestion, write_suggestions
from pmam_plugin.labelling.segments import Excerpt, at_most, excerpts_of
from pmam_plugin.labelling.strategies import Pick, Strategy, choose
from pmam_plugin.labels.events import gaps, union

log = logging.getLogger(__name__)

STRETCH_SECONDS, FEWEST_FRAMES = 3.0, 128
SLIVER = 0.25  # of a stretch; less than this beside an annotated one is not worth opening
MOST_MINUTES, MOST_SEARCH_HOURS = 240, 100
LABELLED_HOURS = 2  # that are embedded, to know what is covered already
WITH_A_DETECTOR: tuple[Strategy, ...] = ("doubtful", "unfamiliar", "coverage")
REASONS = {
    "doubtful": "Doubtful: {}",
    "unfamiliar": "Unlike the labelled examples: {}",
    "coverage": "A new sound",
    "like": "Like {}",
}


def suggest(
    run: str | Path,
    folder: str | Path,
    out: str | Path,
    *,
    like: str | Path | None = None,
    minutes: float = 10,
    seconds: float | None = None,
    search_hours: float = 10,
    channel: int | None = None,
    device: str | None = None,
    seed: int = 0,
) -> list[Suggestion]:
    """Choose the stretches most worth labelling, and write them for Raven, for Audacity and as a page.

    Args:
        run: A run, with or without a detector. What its data file has labels for is not suggested again.
        folder: Holds the recordings, at any depth.
        out: A new or empty folder.
        like: An example sound, or a folder of them. The stretches that are most like any of them are then chosen.
        minutes: Of audio to suggest.
        seconds: The longest stretch. By default 3, or 128 of the model's frames if that is longer.
        search_hours: Of more audio than this, an even sample is searched.
        channel: The only one to use, counted from 1. By default as in the run.
        device: Such as "cpu" or "cuda:1". By default a GPU, if there is one.
        seed: For the sample and the prototypes.

    Returns:
        The suggestions, the most useful first.
    """
    run, folder, out = Path(run), Path(folder), Path(out)
    _check_amounts(minutes, seconds, search_hours)
    require_empty(out)
    if not folder.is_dir():
        raise InputError(f"{folder}: is not a folder that holds audio files.")
    existing = ExistingLabels.read(run / CONFIG) if (run / CONFIG).is_file() else ExistingLabels()
    extractor = FeatureExtractor.load(run, device, channel or existing.channel)
    log.info("%s", describe_device(next(extractor.trunk.parameters()).device, "auto"))
    grid = extractor.trunk.grid
    seconds = seconds or max(STRETCH_SECONDS, FEWEST_FRAMES * grid.hop / grid.sample_rate)
    recordings = {recording.path: recording for recording in name_inputs([folder])}
    strategies: Sequence[Strategy] = WITH_A_DETECTOR if extractor.detector else ["coverage"]
    names: Sequence[str] = extractor.classes
    if like is not None:
        sounds = read_examples(Path(like), seconds, extractor.channel)
        extractor = extractor.seeking(sounds)
        strategies, names = ["like"], [sound.recording.name for sound in sounds]
        for sound in sounds:  # one that lies in the folder would only find itself
            recordings.pop(sound.recording.path, None)

    labelled = _labelled_excerpts(existing, seconds)
    rng = np.random.default_rng([seed, len(labelled)])  # so that each round searches another sample
    unlabelled = _unlabelled_excerpts(without_converted(list(recordings)), existing, seconds, extractor.channel)
    searched = at_most(unlabelled, max(search_hours, minutes / 60), rng)
    log.info("Searching %.2f of %.2f hours that have no labels.", _hours(searched), _hours(unlabelled))
    candidates = extractor.extract(searched, "searching")
    if not candidates:
        raise InputError(f"{folder}: has no audio left to label. All of it is labelled, held out or unreadable.")
    examples = extractor.extract(at_most(labelled, LABELLED_HOURS, rng), "labelled audio") if like is None else []

    pool = pool_of(candidates, examples, existing, extractor.classes, seed)
    picks = choose(pool, minutes * 60, strategies)
    chosen = [candidates[pick.number] for pick in picks]
    suggestions = [
        Suggestion(recordings[one.path], one.onset, one.offset, _reason(pick, names), one.events)
        for pick, one in zip(picks, chosen, strict=True)
    ]
    with corpus_folder(out) as draft:
        write_suggestions(draft, suggestions, grid.sample_rate, extractor.channel)
    return suggestions


def _check_amounts(minutes: float, seconds: float | None, search_hours: float) -> None:
    if not 0 < minutes <= MOST_MINUTES:
        raise InputError(f"The minutes to suggest are above 0 and at most {MOST_MINUTES}, not {minutes:g}.")
    if not 0 < search_hours <= MOST_SEARCH_HOURS:
        raise InputError(f"The hours to search are above 0 and at most {MOST_SEARCH_HOURS}, not {search_hours:g}.")
    if seconds is not None and not 0.5 <= seconds <= 60:
        raise InputError(f"A stretch lasts from 0.5 to 60 seconds, not {seconds:g}.")


def _unlabelled_excerpts(
    paths: Sequence[Path], existing: ExistingLabels, seconds: float, channel: int | None
) -> list[Excerpt]:
    """Of a recording's copies, only the first counts."""
    identities, unreadable = identify_all(paths)
    for error in unreadable.values():
        log.warning("%s It is passed over.", error)
    excerpts = []
    for path in sorted({identity: path for path, identity in reversed(identities.items())}.values()):
        header = audio_header(path)
        check_channel(channel, header.channels, path)
        shortest = min(SLIVER * seconds, header.duration)
        spans = gaps(existing.annotated(path), header.duration)
        excerpts += excerpts_of(path, [span for span in spans if span[1] - span[0] >= shortest], seconds)
    return excerpts


def _labelled_excerpts(existing: ExistingLabels, seconds: float) -> list[Excerpt]:
    excerpts = []
    for path in existing.training:
        duration = audio_header(path).duration
        excerpts += excerpts_of(path, union(existing.annotated(path), duration), seconds)
    return excerpts


def _hours(excerpts: Sequence[Excerpt]) -> float:
    return sum(excerpt.seconds for excerpt in excerpts) / 3600


def _reason(pick: Pick, names: Sequence[str]) -> str:
    return REASONS[pick.strategy].format("" if pick.column is None else names[pick.column])
