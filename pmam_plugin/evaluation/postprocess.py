"""Post-processors, which map scores to scores class by class."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.ndimage

from pmam_plugin.errors import InputError, suggestion
from pmam_plugin.evaluation.scores import Scores, Track
from pmam_plugin.evaluation.sebb import sebb
from pmam_plugin.registry import Registry

Parameters = dict[str, float]


def median(track: Track, length: float = 0.32) -> Track:
    """The window is an odd number of frames, so that it shifts nothing: an even number grows by one."""
    frames = np.diff(track.boundaries)
    if len(frames) > 2 and np.ptp(frames[:-1]) > 0.05 * frames[0]:
        raise InputError("The median filter needs frames of equal length. These scores look post-processed already.")
    size = round(length / frames[0]) // 2 * 2 + 1
    padded = np.pad(track.values, size // 2, mode="symmetric")
    return Track(track.boundaries, scipy.ndimage.median_filter(padded, size)[size // 2 :][: len(frames)])


def segments(track: Track, length: float = 1.0) -> Track:
    """The mean score of each segment. They are counted from time zero."""
    start, end = track.boundaries[[0, -1]]
    inner = np.arange(start // length + 1, (end - 1e-6) / length) * length
    edges = np.concatenate([[start], inner[inner > start + 1e-6], [end]])
    return Track(edges, (np.diff(track.integral(edges)) / np.diff(edges)).astype(track.values.dtype))


class Postprocessor(NamedTuple):
    apply: Callable[..., Track]
    candidates: Sequence[Parameters]  # what tuning tries; the first is the default


_MERGES = [{"merge_abs": value} for value in (0.2, 0.15, 0.3)] + [{"merge_rel": value} for value in (1.5, 2.0, 3.0)]
POSTPROCESSORS: Registry[Postprocessor] = Registry(
    "postprocessors",
    median=Postprocessor(median, [{"length": length} for length in (0.32, 0.08, 0.16, 0.48, 0.64, 0.96, 1.28, 1.92)]),
    sebb=Postprocessor(sebb, [{"step_filter_length": tau, **merge} for tau in (0.48, 0.32, 0.64) for merge in _MERGES]),
    segments=Postprocessor(segments, [{"length": 1.0}]),
)


class Filter(NamedTuple):
    """A post-processor with its parameters."""

    method: str
    parameters: Parameters

    @classmethod
    def checked(cls, method: str, parameters: Parameters | None = None) -> "Filter":
        """Parameters that are left out take their defaults, but a cSEBB threshold given alone is the only one."""
        postprocessor = POSTPROCESSORS[method]
        known = list(inspect.signature(postprocessor.apply).parameters)[1:]
        parameters = parameters or {}
        for name, value in parameters.items():
            if name not in known:
                raise InputError(f"{method} has no parameter '{name}'. {suggestion(name, known)}")
            if not value > 0:
                raise InputError(f"{method}: {name} must be positive.")
        usual = next((c for c in postprocessor.candidates if parameters.keys() <= c.keys()), {})
        return cls(method, usual | parameters)

    def __call__(self, track: Track) -> Track:
        return POSTPROCESSORS[self.method].apply(track, **self.parameters)


def postprocess(scores: Scores, filters: Mapping[str, Filter]) -> Scores:
    return Scores.from_tracks({name: filters[name](scores.track(name)) for name in scores.classes})
