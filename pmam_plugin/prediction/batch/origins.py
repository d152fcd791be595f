"""When and where a recording was made. A time keeps the zone that its source states, and gets none otherwise."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path, PurePosixPath

from pmam_plugin.audio.finding import Input
from pmam_plugin.audio.readers.header import Header
from pmam_plugin.errors import InputError

AUDIOMOTH_COMMENT = re.compile(r"Recorded at (\S+) (\d\d)/(\d\d)/(\d{4}) \(UTC(?:([+-])(\d+)(?::(\d\d))?)?\)")
TIME_IN_NAME = re.compile(r"(?<!\d)((?:19|20)\d\d)-?(\d\d)-?(\d\d)[_T$ -](\d\d)[-_:.]?(\d\d)[-_:.]?(\d\d)(?!\d)")
# What strptime's directives match.
DIRECTIVES = dict.fromkeys(("%y", "%m", "%d", "%H", "%M", "%S"), r"\d\d") | {
    "%Y": r"\d{4}",
    "%j": r"\d{3}",
    "%b": r"[A-Za-z]{3}",
    "%z": r"(?:Z|[+-]\d\d:?\d\d)",
}


def start_in_metadata(header: Header) -> datetime | None:
    """GUANO's timestamp, or the time in an AudioMoth's comment."""
    text = header.guano.get("Timestamp", "")
    if not text and (found := AUDIOMOTH_COMMENT.search(header.comment)):
        clock, day, month, year, sign, hours, minutes = found.groups("")
        text = f"{year}-{month}-{day}T{clock}{sign or '+'}{hours:0>2}:{minutes:0>2}"
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    return None


def start_in_name(path: Path) -> datetime | None:
    """From a name such as SMA01234_20240512_053000.wav."""
    if found := TIME_IN_NAME.search(path.stem):
        with suppress(ValueError):
            return datetime.fromisoformat("{}-{}-{}T{}:{}:{}".format(*found.groups()))
    return None


@dataclass(frozen=True)
class Origins:
    """Tells each recording's start and site.

    Args:
        time_format: How paths give the start, as for `strptime`. Where it matches, it overrules the metadata.
        group: A regular expression, whose match in a recording's name is its site.
    """

    time_format: str | None = None
    group: str | None = None

    def check(self, recordings: Sequence[Input]) -> None:
        """Refuse a pattern that is broken, or that fits none of these recordings."""
        try:
            if self.group and not any(re.search(self.group, recording.name) for recording in recordings):
                raise InputError(f"--group: '{self.group}' matches no name. The first is {recordings[0].name}.")
        except re.error as error:
            raise InputError(f"--group: '{self.group}' is not a regular expression ({error}).") from error
        if self.time_format:
            used = re.findall("%.", self.time_format.replace("%j", "%m%d").replace("%y", "%Y").replace("%b", "%m"))
            if not {"%Y", "%m", "%d", "%H"} <= set(used) <= DIRECTIVES.keys() or len(set(used)) < len(used):
                known = " ".join(DIRECTIVES)
                raise InputError(f"--time-format needs a year, a day and an hour, each once. It knows {known}.")
            if not any(self._start_by_format(recording.path) for recording in recordings):
                cause = f"'{self.time_format}' matches no path. The first is {recordings[0].path}."
                raise InputError(f"--time-format: {cause}")

    def start(self, path: Path, recorded: str) -> datetime | None:
        """When a recording began, if anything says so. `recorded` is what is known already, in ISO 8601, or empty."""
        return self._start_by_format(path) or (datetime.fromisoformat(recorded) if recorded else start_in_name(path))

    def site(self, path: Path, name: str) -> str:
        """What `group` matches in a recording's path in the folder that was given, or else its folder."""
        if self.group and (found := re.search(self.group, name)):
            return "/".join(filter(None, found.groups())) or found[0]
        return str(PurePosixPath(name).parent) if "/" in name else path.parent.name

    @cached_property
    def _time_pattern(self) -> re.Pattern[str]:
        parts = re.split("(%.)", self.time_format or "")
        pattern = "".join(DIRECTIVES.get(part, re.escape(part)) for part in parts)
        return re.compile(rf"(?:(?<!\d)|(?=\D)){pattern}")  # it does not begin inside a number

    def _start_by_format(self, path: Path) -> datetime | None:
        if self.time_format and (found := self._time_pattern.findall(path.as_posix())):
            with suppress(ValueError):
                return datetime.strptime(found[-1], self.time_format)
        return None
