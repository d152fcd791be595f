"""The band, the sample rate and the lengths of frames and clips that suit the labelled sounds."""

import math
from typing import Any, NamedTuple

import numpy as np

from pmam_plugin.config import Config
from pmam_plugin.corpus.corpus import Corpus
from pmam_plugin.corpus.survey import Survey, duration_quantile
from pmam_plugin.errors import some_of

OPTIONS = "model.backbone.options"
CLIP_LENGTH = "audio_max_len"
# Few values to choose from, so that a few more labels seldom change the network or the converted audio.
SAMPLE_RATES = (400, 800, 1600, 3200, 8000, 16_000, 24_000, 32_000, 48_000, 96_000, 144_000, 192_000, 256_000, 384_000)
FRAME_LENGTHS = tuple(0.01 * 2**power for power in range(-3, 5))
USUAL_FRAME = 0.02  # seconds; longer frames would blur the texture that tells long sounds apart
FEWEST_FRAMES = 128  # in a clip
MOST_FRAMES = 256
FRAME_STEP = 32
MASKED_FRAMES = (4, 8)
HEADROOM = 1.3  # above and below the centre of a class, however narrow its band


class Choice(NamedTuple):
    """A setting, and why it has its value."""

    setting: str
    value: Any
    reason: str

    def __str__(self) -> str:
        is_brief = isinstance(self.value, int | float | list)
        return f"{self.setting}={self.value}: {self.reason}" if is_brief else f"{self.setting}: {self.reason}"


def unless_given(config: Config, choice: Choice) -> Choice:
    """The choice, or the user's own value in its place."""
    if not config.is_given_by_hand(choice.setting):
        return choice
    return Choice(choice.setting, config.value_at(choice.setting, choice.value), "given by hand")


class NetworkChoices(NamedTuple):
    """What `choose_network` decides. The clip length belongs to the corpus, and the rest to the settings."""

    settings: list[Choice]
    frame_length: float
    clip_length: Choice


def choose_network(config: Config, corpus: Corpus, survey: Survey) -> NetworkChoices:
    """Each choice builds on those before it, whether they were derived or given."""
    lowest, highest = (unless_given(config, choice) for choice in _band(survey))
    enough = next((rate for rate in SAMPLE_RATES if rate >= 2 * highest.value), SAMPLE_RATES[-1])
    sample_rate = unless_given(config, Choice(f"{OPTIONS}.sample_rate", enough, "the lowest that holds the band"))
    if highest.value > sample_rate.value / 2 and not config.is_given_by_hand(highest.setting):
        highest = Choice(highest.setting, sample_rate.value // 2, "all that the sample rate holds")

    shortest = duration_quantile(survey.events, 0.1) if survey.events else math.inf
    frame = unless_given(config, _frame_length(shortest, sample_rate.value))
    hop = unless_given(config, Choice(f"{OPTIONS}.hop", round(frame.value * sample_rate.value), "one frame"))
    window = unless_given(config, _window(shortest, hop.value, sample_rate.value))
    clip = Choice(CLIP_LENGTH, corpus.clip_seconds, "given in the data file")
    if not corpus.clip_seconds_given:
        clip = _clip_length(survey, frame.value)
    focus = unless_given(config, _focus(survey))
    mask = unless_given(config, _mask_block(config, frame.value))
    return NetworkChoices([lowest, highest, focus, sample_rate, frame, hop, window, mask], frame.value, clip)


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


def _mask_block(config: Config, frame: float) -> Choice:
    fewest, most = MASKED_FRAMES
    seconds = float(np.clip(config.pretrain.mask.block, fewest * frame, most * frame))
    return Choice("pretrain.mask.block", round(seconds, 6), f"a masked block has {fewest} to {most} frames")


def _clip_length(survey: Survey, frame: float) -> Choice:
    wanted = MOST_FRAMES * frame
    reason = "no label has times"
    if survey.events:
        long = duration_quantile(survey.events, 0.9)
        wanted = float(np.clip(2 * long, FEWEST_FRAMES * frame, MOST_FRAMES * frame))
        reason = f"the long events last {long:.3g} s, and a clip has {FEWEST_FRAMES} to {MOST_FRAMES} frames"
    recorded = float(np.quantile([recording.duration for recording in survey.recordings], 0.9))
    if recorded < wanted:
        wanted = recorded
        reason = f"most recordings last under {recorded:.3g} s"
    frames = max(math.ceil(round(wanted / frame) / FRAME_STEP), 2) * FRAME_STEP
    return Choice(CLIP_LENGTH, round(frames * frame, 6), reason)
