"""Recognising a table's columns by the many names that people and programs give them."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pmam_plugin.audio.finding import folded

# For each column, groups of headers from the surest to the least sure. Two headers of one group are a doubt.
_HEADERS = {
    "filename": (
        "filename",
        "beginpath",
        "file recording audiofile beginfile",
        "filepath audiopath path infile soundfile sourcefile notatedpath wavfile audiofilename fname",
        "audio wav clip",
    ),
    "onset": (
        "onset",
        "start begin starttime begintime onsettime",
        "eventonset eventstart tstart timestart tbegin tmin from",
    ),
    "offset": (
        "offset",
        "end stop endtime offsettime",
        "eventoffset eventend tend timeend tstop stoptime tmax to",
    ),
    "duration": ("duration", "deltatime eventduration dur", "length"),
    "event_label": (
        "eventlabel",
        "eventlabels label labels class classes tags species",
        "manualid",
        "commonname",
        "scientificname",
        "speciescode",
        "annotation",
        "tag category classname eventclass",
    ),
    "confidence": ("confidence",),
    # Raven's
    "selection": ("selection",),
    "annotation": ("annotation",),
    "channel": ("channel",),
    "file_offset": ("fileoffset",),
    "end_file": ("endpath", "endfile"),
}
NAMEABLE_COLUMNS = ("filename", "onset", "offset", "duration", "event_label", "confidence")
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_UNIT = re.compile(r" (?:in )?(?:(?P<ms>ms|msec|milliseconds)|s|secs?|seconds|(?:h+ )?mm ss(?: [sf]+)?)$")


def check_nameable(column: str) -> str:
    """A validator for the columns whose headers users may give."""
    if column not in NAMEABLE_COLUMNS:
        raise ValueError(f"the columns are {', '.join(NAMEABLE_COLUMNS)}")
    return column


class Heading(NamedTuple):
    """A header cell without its spelling."""

    words: str
    """In lower case, with single spaces and no unit."""
    in_milliseconds: bool

    @property
    def key(self) -> str:
        """The same for `start_time`, `Start time (s)` and `StartTime`."""
        return self.words.replace(" ", "")


@functools.lru_cache(1 << 14)  # every score file of a folder has the same header
def read_heading(cell: str) -> Heading:
    """Take a header cell apart."""
    words = " ".join(re.findall(r"[^\W_]+", _WORD_BOUNDARY.sub(" ", cell).casefold()))
    if unit := _UNIT.search(words):
        return Heading(words[: unit.start()], in_milliseconds=bool(unit["ms"]))
    return Heading(words, in_milliseconds=False)


def match_columns(header: Sequence[str], wanted: Sequence[str], named: Mapping[str, str]) -> dict[str, list[int]]:
    """For each wanted column that the header has, where it could be.

    Args:
        header: The cells as they are written.
        wanted: Our names for the columns.
        named: Headers that the user gave for some of them. An empty one means that the column is not to be used.
    """
    keys = [read_heading(cell).key for cell in header]
    given = {
        column: [at for at, cell in enumerate(header) if name and folded(cell) == folded(name)]
        for column, name in named.items()
    }
    taken = {at for positions in given.values() for at in positions}
    found = {}
    for column in wanted:
        groups = () if named.get(column) == "" else _HEADERS.get(column, (read_heading(column).key,))
        by_group = ([at for at, key in enumerate(keys) if key in group.split() and at not in taken] for group in groups)
        if positions := given.get(column) or next(filter(None, by_group), None):
            found[column] = positions
    if "onset" in wanted and "onset" not in found and "duration" in found:
        if "infile" in keys and "offset" in found:  # Kaleidoscope's OFFSET is where a sound starts
            found["onset"] = found.pop("offset")
        elif "time" in keys and "date" not in keys and "offset" not in found:
            found["onset"] = [keys.index("time")]
    if "event_label" in wanted and "event_label" not in found and "onset" in found and "name" in keys:
        found["event_label"] = [keys.index("name")]  # elsewhere, this word could mean anything
    return found
