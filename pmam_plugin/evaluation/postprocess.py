"""Post-processors, which map scores to scores class by class."""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy.ndimage

from pmam_plugin.config.decoding_settings import Parameters
from pmam_plugin.errors import InputError, suggestion
from pmam_plugin.evaluation.scores import Scores, Track
from pmam_plugin.evaluation.sebb import sebb
from pmam_plugin.registry import Registry

SCORES_AT_A_TIME = 50_000  # so that the temporaries stay in the cache
MAX_LENGTH = 600.0  # seconds, of any filter


def median(boundaries: np.ndarray, rows: np.ndarray, length: float = 0.32, even: float = 0) -> list[Track]:
    """A median filter of `length` seconds, where 0 is no filter. The ends are mirrored.

    An even number of frames grows by one, so that nothing shifts. With `even` set to 1 it stays, as in SciPy: the
    window then reaches one frame further back than ahead, and the upper of the two middle values is taken.
    """
    if not length:
        return [Track(boundaries, row) for row in rows]
    frames = np.diff(boundaries)
    if len(frames) > 2 and np.ptp(frames[:-1]) > 0.05 * frames[0]:
        raise InputError("The median filter needs frames of equal length. These scores look post-processed already.")
    size = round(round(length / frames[0], 4)) if len(frames) > 1 else 1
    reach = size // 2
    if not (even and size):
        size = 2 * reach + 1
    padded = np.pad(rows, ((0, 0), (reach, reach)), mode="symmetric")
    # SciPy's fast method is for one dimension, and the padding keeps the rows apart.
    filtered = scipy.ndimage.median_filter(padded.ravel(), size).reshape(padded.shape)
    return [Track(boundaries, row) for row in filtered[:, reach : reach + len(frames)]]


def segments(boundaries: np.ndarray, rows: np.ndarray, length: float = 1.0) -> list[Track]:
    """The mean score of each segment. They are counted from time zero."""
    start, end = boundaries[[0, -1]]
    inner = np.arange(start // length + 1, (end - 1e-6) / length) * length
    edges = np.concatenate([[start], inner[inner > start + 1e-6], [end]])
    means = (np.diff(Track(boundaries, row).integral(edges)) / np.diff(edges) for row in rows)
    return [Track(edges, values.astype(rows.dtype)) for values in means]


class Postprocessor(NamedTuple):
    """An entry of `POSTPROCESSORS`.

    Args:
        apply: takes `boundaries[T+1]` in seconds, `rows[n,T]` of scores and the parameters by name, and returns a
            `Track` for each row. Parameters whose names end in `length` are seconds.
        candidates: the sets of parameters that tuning tries. The first is the default.
        may_be_zero: the parameters that may be 0. All others must be positive.
        never_rises: whether no output exceeds its row's highest score. Rows under their threshold are then skipped.
    """

    apply: Callable[..., list[Track]]
    candidates: Sequence[Parameters]
    may_be_zero: Sequence[str] = ()
    never_rises: bool = False


_MEDIANS = [{"length": length} for length in (0.32, 0.08, 0.16, 0.48, 0.64, 0.96, 1.28, 1.92, 0.0)]
_MERGES = [{"merge_abs": value} for value in (0.2, 0.15, 0.3)] + [{"merge_rel": value} for value in (1.5, 2.0, 3.0)]
_STEP_FILTERS = [{"step_filter_length": tau, **merge} for tau in (0.48, 0.32, 0.64) for merge in _MERGES]
POSTPROCESSORS: Registry[Postprocessor] = Registry(
    "postprocessors",
    median=Postprocessor(median, _MEDIANS, may_be_zero=["length", "even"], never_rises=True),
    sebb=Postprocessor(sebb, _STEP_FILTERS, never_rises=True),
    segments=Postprocessor(segments, [{"length": 1.0}], never_rises=True),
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
            if not (value > 0 or (value == 0 and name in postprocessor.may_be_zero)):
                raise InputError(f"{method}: {name} must be positive, not {value:g}.")
            if name.endswith("length") and value > MAX_LENGTH:
                raise InputError(f"{method}: {name} is {value:g}, and the limit is {MAX_LENGTH:g} seconds.")
        usual = next((c for c in postprocessor.candidates if parameters.keys() <= c.keys()), {})
        return cls(method, usual | parameters)

    @property
    def length(self) -> float:
        """The longest of its lengths, in seconds."""
        return max((value for name, value in self.parameters.items() if name.endswith("length")), default=0.0)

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


class Postprocessing(NamedTuple):
    """One method's filter and threshold for each class."""

    filters: dict[str, Filter]
    thresholds: dict[str, float]


def postprocess(scores: Mapping[str, Scores], filters: Mapping[str, Filter]) -> dict[str, Scores]:
    """Filter `scores`, which are by clip, with `filters`, which are by class. Classes with no filter are left out."""
    sharing: dict[str, list[str]] = {}  # classes with the same filter go through together
    for name, chosen in filters.items():
        sharing.setdefault(repr(chosen), []).append(name)
    tracks: dict[tuple[str, str], Track] = {}
    for names in sharing.values():
        pairs = list(itertools.product(scores, names))
        filtered = filters[names[0]]([scores[clip].track(name) for clip, name in pairs])
        tracks.update(zip(pairs, filtered, strict=True))
    return {
        clip: Scores.from_tracks({name: tracks[clip, name] for name in raw.classes if name in filters})
        for clip, raw in scores.items()
    }
