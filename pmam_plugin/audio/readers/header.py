"""What every reader tells about a file."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pmam_plugin.errors import InputError


class NoSoundError(InputError):
    """A video that has no sound track."""


@dataclass(frozen=True)
class Header:
    """What a file really holds, whatever it says of itself."""

    sample_rate: int
    channels: int
    duration: float
    """In seconds. Of a lossy file, to within the padding of its last frame."""
    cut_off: bool = False
    """Whether the file has lost its end. `duration` is then what survives."""
    comment: str = field(default="", compare=False)
    """The file's comment tag, in which an AudioMoth says when it recorded."""
    guano: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The fields of its GUANO metadata, such as `Timestamp`."""
    time_expansion: int = 1
    """How many times slower than life the file plays. The sample rate and the duration here are the true ones, so
    times in Audacity and Raven, which play the file as it is stored, are that many times ours."""
