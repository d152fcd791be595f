"""What every reader tells about a file."""

from dataclasses import dataclass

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
