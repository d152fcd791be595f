"""Post-processors, which map scores to scores class by class."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.ndimage

from pmam_plugin.errors import InputError, suggestion
from pmam_plugin.evaluation.scores import Scores, Track
from pmam_plugin.evaluation.sebb import sebb
from pmam_plugin.registry import Registry

Parameters = dict[str, float]
SCORES_AT_A_TIME = 50_000  # so that the temporaries stay in the cache


def median(boundaries: np.ndarray, rows: np.ndarray, length: float = 0.32) -> list[Track]:
    """The window is an odd number of frames, so that it shifts nothing: an even number grows by one."""
    frames = np.diff(boundaries)
    if len(frames) > 2 and np.ptp(frames[:-1]) > 0.05 * frames[0]:
        raise InputError("The median filter needs frames of equal length. These scores look post-processed already.")
    reach = round(round(length / frames[0], 4)) // 2 if len(frames) > 1 else 0
    padded = np.pad(rows, ((0, 0), (reach, reach)), mode="symmetric")
    # SciPy's fast method is for one dimension, and the padding keeps the rows apart.
    filtered = scipy.ndimage.median_filter(padded.ravel(), 2 * reach + 1).reshape(padded.shape)
    return [Track(boundaries, row) for row in filtered[:, reach : reach + len(frames)]]


def segments(boundaries: np.ndarray, rows: np.ndarray, length: float = 1.0) -> list[Track]:
    """The mean score of each segment. They are counted from time zero."""
    start, end = boundaries[[0, -1]]
    inner = np.arange(start // length + 1, (end - 1e-6) / length) * length
    edges = np.concatenate([[start], inner[inner > start + 1e-6], [end]])
    means = (np.diff(Track(boundaries, row).integral(edges)) / np.diff(edges) for row in rows)
    return [Track(edges, values.astype(rows.dtype)) for values in means]


class Postprocessor(NamedTuple):
    apply: Callable[..., list[Track]]  # takes `boundaries[T+1]`, `rows[n,T]` and the parameters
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
        known = list(inspect.signature(postprocessor.apply).parameters)[2:]
        parameters = parameters or {}
        for name, value in parameters.items():
            if name not in known:
                raise InputError(f"{method} has no parameter '{name}'. {suggestion(name, known)}")
            if not value > 0:
                raise InputError(f"{method}: {name} must be positive.")
        usual = next((c for c in postprocessor.candidates if parameters.keys() <= c.keys()), {})
        return cls(method, usual | parameters)

    def __call__(self, tracks: Sequence[Track]) -> list[Track]:
        """Neighbours with the same boundaries go through together."""
        apply = POSTPROCESSORS[self.method].apply
        filtered: list[Track] = []
        for _, group in itertools.groupby(tracks, lambda track: track.boundaries.tobytes()):
            alike = list(group)
            size = max(SCORES_AT_A_TIME // len(alike[0].values), 1)
            for start in range(0, len(alike), size):
                rows = np.stack([track.values for track in alike[start : start + size]])
                filtered += apply(alike[0].boundaries, rows, **self.parameters)
        return filtered


def postprocess(scores: Mapping[str, Scores], filters: Mapping[str, Filter]) -> dict[str, Scores]:
    """`scores` by clip, and `filters` by class."""
    by_class = {name: chosen([clip.track(name) for clip in scores.values()]) for name, chosen in filters.items()}
    return {
        clip: Scores.from_tracks({name: by_class[name][row] for name in raw.classes})
        for row, (clip, raw) in enumerate(scores.items())
    }
