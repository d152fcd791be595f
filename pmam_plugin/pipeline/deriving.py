"""The settings that the data decides: the band, the lengths of frames and clips, and what post-processing to try."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pmam_plugin.config import Config
from pmam_plugin.config.loading import with_defaults
from pmam_plugin.config.model import PmamSettings
from pmam_plugin.corpus.contents import Corpus, Recording
from pmam_plugin.corpus.survey import (
    Occurrence,
    Spectrum,
    class_spectrum,
    duration_quantile,
    durations_of,
    training_events,
)
from pmam_plugin.errors import some_of
from pmam_plugin.evaluation.selection import DESED_CLASSES
from pmam_plugin.models.front_ends import Band
from pmam_plugin.models.storage import load_trunk
from pmam_plugin.pipeline.stages import TRUNK

log = logging.getLogger(__name__)

OPTIONS = "model.backbone.options"
CLIP_LENGTH = "audio_max_len"
# Few values to choose from, so that a few more labels seldom change the network or the converted audio.
SAMPLE_RATES = (400, 800, 1600, 3200, 8000, 16_000, 24_000, 32_000, 48_000, 96_000, 144_000, 192_000, 256_000, 384_000)
FRAME_LENGTHS = tuple(0.01 * 2**power for power in range(-3, 5))
USUAL_FRAME = 0.02  # seconds; longer frames would blur the texture that tells long sounds apart
FEWEST_FRAMES, MOST_FRAMES, FRAME_STEP = 128, 256, 32  # in a clip
HEADROOM = 1.3  # above and below the centre of a class, however narrow its band
LEAST_CHANGE, MOST_CHANGE = 1.02, 1.4  # of pitch and tempo, as a ratio
EQUALISER_DB = (7, 14)  # at those two
MEASURING_ERROR = 1.06  # of an event's pitch: half a band of the survey


class Choice(NamedTuple):
    """A setting, and why it has its value."""

    setting: str
    value: Any
    reason: str


class Survey(NamedTuple):
    """What the training splits hold."""

    recordings: list[Recording]  # the labelled ones, or all if none is
    events: dict[str, list[Occurrence]]  # by class
    spectra: dict[str, Spectrum | None]  # by class; None where the labels do not show it


class Derived(NamedTuple):
    """A run's settings and corpus once the data has had its say."""

    config: Config
    corpus: Corpus
    choices: list[Choice]
    spectra: dict[str, Spectrum | None]


def derive_settings(config: Config, corpus: Corpus) -> Derived:
    """Fill in what follows from the training labels and audio. A setting that was given by hand stays."""
    published = set(DESED_CLASSES) <= set(corpus.classes) and not config.crops
    adapts_network = config.model.backbone.name == "efficientnet" and not config.start_from
    if published and not adapts_network:
        return Derived(config, corpus, [], {})

    survey = _survey(corpus)
    choices = []
    frame = config.model.frame_length if isinstance(config.model, PmamSettings) else 0.064
    if adapts_network:
        choices += _network(config, corpus, survey)
        frame = _value_of("model.frame_length", choices)
        corpus = replace(corpus, clip_seconds=_value_of(CLIP_LENGTH, choices))
    elif config.start_from and (config.start_from / TRUNK).is_dir():
        trunk = load_trunk(config.start_from / TRUNK)
        frame = trunk.grid.hop / trunk.grid.sample_rate
        corpus = corpus if corpus.clip_seconds_given else replace(corpus, clip_seconds=trunk.clip_seconds)
    if config.crops or config.mixtures.per_clip:
        choices += _variation(config, survey)
    if config.crops:
        choices += _batch_sizes(config, round(corpus.clip_seconds / frame))
    if not published:
        choices += _postprocessing(config, survey, frame)
    values = {choice.setting: choice.value for choice in choices if choice.setting != CLIP_LENGTH}
    return Derived(with_defaults(config, values), corpus, choices, survey.spectra)


def describe_choices(choices: Sequence[Choice]) -> str:
    """One line for each, as the setting would be given by hand."""
    lines = ["Chosen from the data:"]
    for setting, value, reason in choices:
        is_brief = isinstance(value, int | float | list)
        lines.append(f"  {setting}={value}: {reason}" if is_brief else f"  {setting}: {reason}")
    return "\n".join(lines)


def warn_of_unheard_classes(spectra: Mapping[str, Spectrum | None], band: Band) -> None:
    """Name the classes that stand out mostly where the front end is deaf."""
    unheard = [
        f"{name} ({spectrum.lowest:,.0f} to {spectrum.highest:,.0f} Hz)"
        for name, spectrum in spectra.items()
        if spectrum and not band.lowest <= spectrum.centre <= band.highest
    ]
    if unheard:
        log.warning(
            "This model hears from %s to %s Hz, and these classes lie mostly outside that: %s. "
            "The `small` preset takes its band from the labels.",
            f"{band.lowest:,.0f}",
            f"{band.highest:,.0f}",
            some_of(unheard, 50),
        )


def _survey(corpus: Corpus) -> Survey:
    everything = [r for split in corpus.with_role("training") for r in corpus.splits[split].recordings]
    labelled = [recording for recording in everything if recording.events or recording.tags]
    events = training_events(corpus)
    spectra = {
        name: class_spectrum(events[name], corpus.channel) if name in events else None for name in corpus.classes
    }
    return Survey(labelled or everything, events, spectra)


def _value_of(setting: str, choices: Sequence[Choice]) -> Any:
    return next(choice.value for choice in choices if choice.setting == setting)


def _unless_given(config: Config, choice: Choice) -> Choice:
    if not config.is_given_by_hand(choice.setting):
        return choice
    value = config.model_dump()
    for key in choice.setting.split("."):
        value = value.get(key, choice.value) if isinstance(value, dict) else value
    return Choice(choice.setting, value, "given by hand")


def _network(config: Config, corpus: Corpus, survey: Survey) -> list[Choice]:
    """Each choice builds on those before it, whether they were derived or given."""
    lowest, highest = (_unless_given(config, choice) for choice in _band(survey))
    enough = next((rate for rate in SAMPLE_RATES if rate >= 2 * highest.value), SAMPLE_RATES[-1])
    sample_rate = _unless_given(config, Choice(f"{OPTIONS}.sample_rate", enough, "the lowest that holds the band"))
    if highest.value > sample_rate.value / 2 and not config.is_given_by_hand(highest.setting):
        highest = Choice(highest.setting, sample_rate.value // 2, "all that the sample rate holds")

    shortest = duration_quantile(survey.events, 0.1) if survey.events else math.inf
    frame = _unless_given(config, _frame_length(shortest, sample_rate.value))
    hop = _unless_given(config, Choice(f"{OPTIONS}.hop", round(frame.value * sample_rate.value), "one frame"))
    window = _unless_given(config, _window(shortest, hop.value, sample_rate.value))
    clip = Choice(CLIP_LENGTH, corpus.clip_seconds, "given in the data file")
    if not corpus.clip_seconds_given:
        clip = _clip_length(survey, frame.value)
    return [lowest, highest, _unless_given(config, _focus(survey)), sample_rate, frame, hop, window, clip]


def _band(survey: Survey) -> list[Choice]:
    recorded = max(recording.sample_rate for recording in survey.recordings) // 2
    spectra = {name: spectrum for name, spectrum in survey.spectra.items() if spectrum}
    unknown = [name for name in survey.spectra if name not in spectra]
    if unknown or not spectra:
        reason = f"the labels do not show the band of {some_of(unknown, 3)}" if unknown else "there are no labels"
        return [Choice(f"{OPTIONS}.lowest", 0, reason), Choice(f"{OPTIONS}.highest", recorded, "all that was recorded")]
    low = min(spectra, key=lambda name: spectra[name].lowest)
    high = max(spectra, key=lambda name: spectra[name].highest)
    centres = [spectrum.centre for spectrum in spectra.values()]
    lowest = 2 ** math.floor(math.log2(min(spectra[low].lowest, min(centres) / HEADROOM)))
    highest = min(_rounded_up(max(spectra[high].highest, max(centres) * HEADROOM)), recorded)
    return [
        Choice(f"{OPTIONS}.lowest", lowest, f"{low} stands out from {spectra[low].lowest:,.0f} Hz"),
        Choice(
            f"{OPTIONS}.highest", highest, f"{high} stands out up to {min(spectra[high].highest, recorded):,.0f} Hz"
        ),
    ]


def _focus(survey: Survey) -> Choice:
    """One class far from the others, or one that wind has made look so, should not cost them their resolution."""
    spectra = [spectrum for spectrum in survey.spectra.values() if spectrum]
    if len(spectra) <= len(survey.spectra) / 2:
        return Choice(f"{OPTIONS}.focus", None, "none, as the labels do not show where most classes are")
    lowest = np.quantile([spectrum.lowest for spectrum in spectra], 0.25, method="lower") / HEADROOM
    highest = np.quantile([spectrum.highest for spectrum in spectra], 0.75, method="higher") * HEADROOM
    half_octaves = [round(2 ** (round(2 * math.log2(frequency)) / 2)) for frequency in (lowest, highest)]
    return Choice(f"{OPTIONS}.focus", half_octaves, "most classes lie there, so the bands are denser there")


def _rounded_up(frequency: float) -> float:
    """To the top of a sample rate's band."""
    return next((rate // 2 for rate in SAMPLE_RATES if rate / 2 >= frequency), math.ceil(frequency))


def _frame_length(shortest: float, sample_rate: int) -> Choice:
    longest = max(USUAL_FRAME, 64 / sample_rate)
    fitting = [frame for frame in FRAME_LENGTHS if frame <= min(shortest / 3, longest)]
    frame = max([*fitting, next(frame for frame in FRAME_LENGTHS if frame * sample_rate >= 8)])
    if math.isinf(shortest):
        return Choice("model.frame_length", frame, "no label has times")
    return Choice("model.frame_length", frame, f"the short events last {shortest:.3g} s, and need three frames or more")


def _window(shortest: float, hop: int, sample_rate: int) -> Choice:
    """At low sample rates, a frame has too few samples to resolve the band."""
    wanted = max(1.6 * hop, min(256, shortest / 2 * sample_rate))
    window = 2 ** round(math.log2(wanted))
    return Choice(f"{OPTIONS}.window", window, f"{1000 * window / sample_rate:.3g} ms for each spectrum")


def _clip_length(survey: Survey, frame: float) -> Choice:
    wanted, reason = MOST_FRAMES * frame, "no label has times"
    if survey.events:
        long = duration_quantile(survey.events, 0.9)
        wanted = float(np.clip(2 * long, FEWEST_FRAMES * frame, MOST_FRAMES * frame))
        reason = f"the long events last {long:.3g} s, and a clip has {FEWEST_FRAMES} to {MOST_FRAMES} frames"
    recorded = float(np.quantile([recording.duration for recording in survey.recordings], 0.9))
    if recorded < wanted:
        wanted, reason = recorded, f"most recordings last under {recorded:.3g} s"
    frames = max(math.ceil(round(wanted / frame) / FRAME_STEP), 2) * FRAME_STEP
    return Choice(CLIP_LENGTH, round(frames * frame, 6), reason)


def _variation(config: Config, survey: Survey) -> list[Choice]:
    """Sounds may vary as much as the events of one class do, so classes that pitch tells apart stay apart."""
    spreads = [spectrum.spread for spectrum in survey.spectra.values() if spectrum]
    change, reason = LEAST_CHANGE, "the labels do not show how pitch varies"
    if spreads:
        spread = float(np.median(spreads))
        change = round(float(np.clip(spread / MEASURING_ERROR, LEAST_CHANGE, MOST_CHANGE)), 2)
        reason = f"within a class, pitch varies by about {spread - 1:.0%}"
    decibels = round(float(np.interp(change, [LEAST_CHANGE, MOST_CHANGE], EQUALISER_DB)))
    return [
        _unless_given(config, Choice("mixtures.speed", change, reason)),
        _unless_given(config, Choice("mixtures.equaliser_db", decibels, "timbre varies the more, the more pitch does")),
    ]


def _batch_sizes(config: Config, frames: int) -> list[Choice]:
    """A step takes the same time with long clips, as there are fewer of them."""
    if frames <= MOST_FRAMES:
        return []
    sizes = {f"finetune.batch.{split}": size for split, size in config.finetune.batch if size}
    sizes["pretrain.batch_size"] = config.pretrain.batch_size
    return [
        Choice(setting, max(round(size * MOST_FRAMES / frames), 1), f"a clip has {frames} frames")
        for setting, size in sizes.items()
        if not config.is_given_by_hand(setting)
    ]


def _postprocessing(config: Config, survey: Survey, frame: float) -> list[Choice]:
    typical = {name: float(np.median(durations_of(listed))) for name, listed in survey.events.items()}
    methods = {
        "median": (_medians, "from no filter to two thirds of each class's typical event"),
        "sebb": (_step_filters, "step filters no longer than each class's typical event"),
    }
    choices = []
    for method in sorted(methods.keys() & config.postprocess.keys()):
        candidates_for, reason = methods[method]
        prefix = f"postprocess.{method}"
        if config.postprocess[method].fixed and not config.is_given_by_hand(f"{prefix}.fixed"):
            choices.append(Choice(f"{prefix}.fixed", {}, "cleared, as the preset's lengths are for DESED"))
        if typical and not any(config.is_given_by_hand(f"{prefix}.{key}") for key in ("grid", "candidates")):
            candidates = {name: candidates_for(seconds, frame) for name, seconds in typical.items()}
            choices.append(Choice(f"{prefix}.candidates", candidates, reason))
    return choices


def _medians(event_seconds: float, frame: float) -> list[dict[str, float]]:
    """Odd numbers of frames. A filter erases events of under half its length, and one frame is no filter."""
    reaches = (int(min(event_seconds, 4) * share / frame / 2) for share in (2 / 3, 1 / 3, 1 / 8, 0))
    return [{"length": round((2 * reach + 1) * frame, 6) if reach else 0} for reach in dict.fromkeys(reaches)]


def _step_filters(event_seconds: float, frame: float) -> list[dict[str, float]]:
    """The authors' lengths of about half a second suit events of a second. Longer events want only a little more."""
    usual = min(event_seconds, math.sqrt(event_seconds) / 2)
    halves = (max(round(usual * factor / frame / 2), 2) for factor in (1, 0.6))
    return [
        {"step_filter_length": round(2 * half * frame, 6), "merge_rel": ratio}
        for half in dict.fromkeys(halves)
        for ratio in (2.2, 1.7, 3)
    ]
