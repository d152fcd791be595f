"""The score by which validation chooses epochs, filters and the default post-processor."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pmam_plugin.config.decoding_settings import SelectionSettings
from pmam_plugin.evaluation.metrics.counting.timeline import Timeline
from pmam_plugin.evaluation.metrics.precision_recall import HALF_OVERLAP, average_precision
from pmam_plugin.evaluation.metrics.psds import PSDS1, class_roc, most_false_alarms
from pmam_plugin.evaluation.metrics.summary import psds
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.scores import Scores, Track

CLEAR_LEAD = 0.01  # small validation sets tell nothing from less
DESED_CLASSES = (
    "Alarm_bell_ringing", "Blender", "Cat", "Dishes", "Dog", "Electric_shaver_toothbrush", "Frying", "Running_water",
    "Speech", "Vacuum_cleaner",
)  # fmt: skip


def is_desed(classes: Collection[str]) -> bool:
    """Whether the classes include DESED's ten, so that the published settings apply."""
    return set(DESED_CLASSES) <= set(classes)


@dataclass(frozen=True)
class Criterion:
    """Either PSDS1, as published, or the mean of event mAP and the classes' own PSDS1.

    PSDS1 subtracts the spread between classes and allows few false alarms, so on hard data it is 0 for every system.
    Event mAP has no such floor, but on easy data it reaches 1 while the timing can still improve.
    """

    psds1_alone: bool = False
    margin: float = 0.0  # by which a filter must beat a class's first, divided by the class's events

    @classmethod
    def of(cls, settings: SelectionSettings, classes: Collection[str]) -> "Criterion":
        """What the settings ask for on a model with these classes."""
        if settings.score == "psds1" or (settings.score == "auto" and is_desed(classes)):
            return cls(psds1_alone=True)
        return cls(margin=settings.margin)

    @property
    def name(self) -> str:
        """As `selection.score` has it."""
        return "psds1" if self.psds1_alone else "map_and_psds1"

    def choose(self, scores: Sequence[float]) -> int:
        """The place of the best of some detectors' scores, or 0 if the best is not clearly better than the first."""
        best = scores.index(max(scores))
        lead = 0 if self.psds1_alone else CLEAR_LEAD
        return best if scores[best] > scores[0] + lead else 0

    def class_score(self, timeline: Timeline, name: str, tracks: Sequence[Track]) -> float:
        """From 0 to 1, for one class's scores in the order of the timeline's clips."""
        found = timeline.detections(name, tracks, most_false_alarms(timeline) if self.psds1_alone else None)
        own_psds1 = class_roc(timeline, name, found, PSDS1).area()
        if self.psds1_alone:
            return own_psds1
        return (average_precision(timeline.count(name, found, HALF_OVERLAP)) + own_psds1) / 2

    def score(self, scores: Mapping[str, Scores], reference: Reference) -> float:
        """From 0 to 1, for post-processed scores by clip."""
        if self.psds1_alone:
            return psds(scores, reference).value
        timeline = Timeline.of(reference, scores)
        by_class = [self.class_score(timeline, name, timeline.tracks(name, scores)) for name in timeline.truth]
        return float(np.mean(by_class))
