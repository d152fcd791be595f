"""Filling in the settings that the data decides, before anything is trained."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pmam_plugin.config import Config
from pmam_plugin.config.loading import with_defaults
from pmam_plugin.config.model import PmamSettings
from pmam_plugin.corpus.corpus import Corpus
from pmam_plugin.corpus.survey import Spectrum, Survey, durations_of, survey_of
from pmam_plugin.errors import some_of
from pmam_plugin.evaluation.selection import is_desed
from pmam_plugin.evaluation.tuning import median_candidates, sebb_candidates
from pmam_plugin.files import TRUNK
from pmam_plugin.models.backbones import BACKBONES
from pmam_plugin.models.front_ends import Band
from pmam_plugin.models.storage import load_trunk
from pmam_plugin.pipeline.auto_config.network import CLIP_LENGTH, MOST_FRAMES, Choice, choose_network, unless_given

log = logging.getLogger(__name__)

CRNN_FRAME = 0.064  # seconds
LEAST_CHANGE = 1.02  # of pitch and tempo, as a ratio
MOST_CHANGE = 1.4
EQUALISER_DB = (7, 14)  # at those two
MEASURING_ERROR = 1.06  # of an event's pitch: half a band of the survey
MIXTURES_A_CLIP = {"strong": 3, "synth": 3, "weak": 2, "unlabeled": 1}


class Derived(NamedTuple):
    """A run's settings and corpus once the data has had its say."""

    config: Config
    corpus: Corpus
    choices: list[Choice]
    spectra: dict[str, Spectrum | None]


def derive_settings(config: Config, corpus: Corpus) -> Derived:
    """Fill in what follows from the training labels and audio. A setting that was given by hand stays."""
    backbone = BACKBONES[config.model.backbone.name]
    has_free_band = isinstance(config.model, PmamSettings) and backbone.has_free_band
    if backbone.clip_seconds and not corpus.clip_seconds_given:
        corpus = replace(corpus, clip_seconds=backbone.clip_seconds)
    if is_desed(corpus.classes) and not (has_free_band or config.crops):
        return Derived(config, corpus, [], {})

    survey = survey_of(corpus)
    choices = []
    frame = config.model.frame_length if isinstance(config.model, PmamSettings) else CRNN_FRAME
    if config.start_from and (config.start_from / TRUNK).is_dir():
        trunk = load_trunk(config.start_from / TRUNK)
        frame = trunk.grid.hop / trunk.grid.sample_rate
        if not corpus.clip_seconds_given:
            corpus = replace(corpus, clip_seconds=trunk.clip_seconds)
        if config.crops and trunk.embedding_source:
            choices += _mixtures_instead_of_crops()
    elif has_free_band:
        network = choose_network(config, corpus, survey)
        frame = network.frame_length
        corpus = replace(corpus, clip_seconds=network.clip_length.value)
        choices += [*network.settings, network.clip_length]
    if config.crops:
        choices += _variation(config, survey)
        choices += _batch_sizes(config, round(corpus.clip_seconds / frame))
    if config.selection.try_without_clip_score and config.is_given_by_hand("decode.clip_score"):
        choices.append(unless_given(config, Choice("selection.try_without_clip_score", False, "a clip score is given")))
    choices += _postprocessing(config, survey, frame)
    if choices:
        log.info("Chosen from the data:%s", "".join(f"\n  {choice}" for choice in choices))
    values = {choice.setting: choice.value for choice in choices if choice.setting != CLIP_LENGTH}
    return Derived(with_defaults(config, values), corpus, choices, survey.spectra)


def warn_of_classes_out_of_band(spectra: Mapping[str, Spectrum | None], band: Band) -> None:
    """Name the classes that stand out mostly where the front end is deaf."""
    outside = [
        f"{name} ({spectrum.lowest:,.0f} to {spectrum.highest:,.0f} Hz)"
        for name, spectrum in spectra.items()
        if spectrum and not band.lowest <= spectrum.centre <= band.highest
    ]
    if outside:
        log.warning(
            "This model covers %s to %s Hz, and these classes lie mostly outside that: %s. "
            "The `small` preset takes its band from the labels.",
            f"{band.lowest:,.0f}",
            f"{band.highest:,.0f}",
            some_of(outside, 50),
        )


def _mixtures_instead_of_crops() -> list[Choice]:
    return [
        Choice("crops", False, "the trunk's backbone is frozen, and runs on each clip once"),
        Choice("mixtures.per_clip", MIXTURES_A_CLIP, "mixtures take the place of the crops"),
    ]


def _variation(config: Config, survey: Survey) -> list[Choice]:
    """Sounds may vary as much as the events of one class do, so classes that pitch tells apart stay apart."""
    spreads = [spectrum.spread for spectrum in survey.spectra.values() if spectrum]
    change = LEAST_CHANGE
    reason = "the labels do not show how pitch varies"
    if spreads:
        spread = float(np.median(spreads))
        change = round(float(np.clip(spread / MEASURING_ERROR, LEAST_CHANGE, MOST_CHANGE)), 2)
        reason = f"within a class, pitch varies by about {spread - 1:.0%}"
    decibels = round(float(np.interp(change, [LEAST_CHANGE, MOST_CHANGE], EQUALISER_DB)))
    return [
        unless_given(config, Choice("mixtures.speed", change, reason)),
        unless_given(config, Choice("mixtures.equaliser_db", decibels, "timbre varies the more, the more pitch does")),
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
        "median": (median_candidates, "from no filter to two thirds of each class's typical event"),
        "sebb": (sebb_candidates, "step filters to suit each class's typical event"),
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
