"""Tables of labels, of durations and of clips, in DESED's formats and those like them."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from pmam_plugin.audio.finding import clip_id
from pmam_plugin.audio.readers.header import Header
from pmam_plugin.errors import Faults, InputError, some_of
from pmam_plugin.labels.class_names import AnnotatedFor, ClassNames, Mark, Meaning
from pmam_plugin.labels.events import POINT_REACH, Event, Stretch, TimedLabels, around
from pmam_plugin.labels.tables import Row, Table, find_table, naming_hint, open_table, read_lines, write_table
from pmam_plugin.labels.tags import TagReader

log = logging.getLogger(__name__)

STRONG_COLUMNS = ("filename", "onset", "offset", "event_label")
TIME_COLUMNS = ("onset", "offset", "duration")
TIME_DECIMALS = 6
LABEL_OVERRUN = 0.25  # seconds; DESED lengthens short events to this, even at the end of a clip


@contextmanager
def _gathering(faults: Faults | None) -> Iterator[Faults]:
    """The caller's `faults`, or else new ones that are raised after the block."""
    gathered = Faults() if faults is None else faults
    yield gathered
    if faults is None:
        gathered.raise_any()


def read_filename(row: Row) -> str:
    """A row's file name, which must lie inside its split's folder."""
    name = PurePosixPath(row.cells["filename"].replace("\\", "/"))
    if not name.parts:
        raise row.error("has no filename.")
    if name.is_absolute() or ".." in name.parts:
        raise row.error(f"'{name}' must be a name inside the split's audio folder.")
    return str(name)


def read_timed(
    path: Path,
    names: ClassNames | None = None,
    columns: Mapping[str, str] | None = None,
    faults: Faults | None = None,
) -> dict[str, TimedLabels]:
    """Timed labels by file name. A row with a name alone is a clip with no events.

    Args:
        path: The table.
        names: Spells the classes, and collects them.
        columns: Headers that the user gave for some columns.
        faults: Gets the bad rows. By default they are raised together.
    """
    names = names or ClassNames()
    table = open_table(path, ["filename", "event_label"], [*TIME_COLUMNS, "confidence"], columns)
    require_times(table)
    labels: dict[str, TimedLabels] = {}
    with _gathering(faults) as gathered:
        for row in table.rows(gathered):
            with gathered.collecting():
                found = labels.setdefault(read_filename(row), TimedLabels())
                if event := read_event(row, names):
                    found.extend(labels_of(event, names, row.place))
    report_points(labels, path)
    return labels


def read_strong(path: Path, names: ClassNames | None = None) -> dict[str, list[Event]]:
    """The events alone of `read_timed`, by file name."""
    return {filename: labels.events for filename, labels in read_timed(path, names).items()}


def require_times(table: Table) -> None:
    """Refuse a table that lacks an onset, or both an offset and a duration."""
    if "onset" not in table.columns or not table.columns.keys() & {"offset", "duration"}:
        lacking = "offset" if "onset" in table.columns else "onset"
        raise InputError(
            f"{table.path}: has no {lacking} column, and needs one for both onset and offset (or duration). "
            f"Its columns are {some_of(table.header, 20)}. {naming_hint(lacking)}"
        )


def read_times(row: Row) -> Stretch:
    """A row's onset and offset, whether it gives the offset or a duration."""
    onset = row.seconds("onset")
    return onset, row.seconds("offset") if "offset" in row.cells else round(onset + row.seconds("duration"), 9)


def read_event(row: Row, names: ClassNames) -> Event | None:
    """A row's times and confidence, and its label as it is written. None for a row that says there are no events."""
    label = row.cells["event_label"]
    has_label = row.has("event_label") or names.recognises(label)
    if not (row.has("onset") or row.has("offset") or row.has("event_label")):
        return None
    onset, offset = read_times(row)
    confidence = row.number("confidence") if row.has("confidence") else 1.0
    if onset < 0:
        raise row.error(f"the onset, {onset:g} s, is negative.")
    if offset < onset:
        raise row.error(f"the offset, {offset:g} s, is not after the onset, {onset:g} s.")
    if not 0 <= confidence <= 1:
        raise row.error(f"the confidence, {confidence:g}, is not between 0 and 1.")
    if not has_label and offset == 0:  # a way to write a clip with no events
        return None
    if not has_label:
        raise row.error(f"has times but no class. Write {Mark.UNKNOWN.value} for a sound that nobody identified.")
    return Event(onset, offset, label, confidence)


def labels_of(event: Event, names: ClassNames, origin: object) -> TimedLabels:
    """What `read_event` read means: an event, an unknown sound, an annotated stretch, or nothing."""
    onset, offset, label, confidence = event
    is_point = round(onset, TIME_DECIMALS) == round(offset, TIME_DECIMALS)
    match names.meaning(label, origin):
        case Mark.UNWANTED:
            return TimedLabels()
        case Mark.ANNOTATED | AnnotatedFor() if is_point:
            raise InputError(f"{origin}: an annotated stretch has no length.")
        case Mark.ANNOTATED:
            return TimedLabels(annotated=[(onset, offset)])
        case AnnotatedFor(name):
            return TimedLabels(annotated_for=[Event(onset, offset, name)])
        case Mark.UNKNOWN if is_point:
            return TimedLabels(unknown=[around(onset)])
        case Mark.UNKNOWN:
            return TimedLabels(unknown=[(onset, offset)])
        case str(name):
            event = Event(onset, offset, name, confidence)
            return TimedLabels(points=[event]) if is_point else TimedLabels(events=[event])


def check_times(labels: TimedLabels, path: Path, header: Header, origin: object) -> None:
    """Refuse labels that reach past their recording. A stretch may end late, as that says nothing false."""
    stretches = {Mark.UNKNOWN: labels.unknown, Mark.ANNOTATED: labels.annotated}
    late = [
        Event(*stretch, mark.value)
        for mark, found in stretches.items()
        for stretch in found
        if stretch[0] >= header.duration
    ]
    late += [
        event
        for event in labels.events
        if event.onset >= header.duration or event.offset > header.duration + LABEL_OVERRUN
    ]
    late += [stretch for stretch in labels.annotated_for if stretch.onset >= header.duration]
    late += [point for point in labels.points if point.onset > header.duration + LABEL_OVERRUN]
    ending = "is cut off after" if header.cut_off else "lasts"
    slowed = f" It plays {header.time_expansion} times slower, but a table's times are true ones."
    faults = Faults()
    for event in late:
        faults.add(
            InputError(
                f"{origin}: {event.label} from {event.onset:g} s in {path.name} ends at {event.offset:g} s, "
                f"but the recording {ending} {header.duration:.2f} s.{slowed if header.time_expansion > 1 else ''}"
            )
        )
    faults.raise_any()


def report_points(labels: Mapping[str, TimedLabels], origin: object) -> None:
    """Warn of the events that have no length."""
    points = [
        f"{point.label} at {point.onset:g} s in {name}" for name, found in labels.items() for point in found.points
    ]
    if points:
        log.warning(
            "%s: %d events have no length, so they and the %g s on either side count in no loss and no score: %s. "
            "`pmam init --point-seconds` gives them a length.",
            *(origin, len(points), POINT_REACH, some_of(points)),
        )


def read_weak(
    path: Path, names: ClassNames, columns: Mapping[str, str] | None = None, faults: Faults | None = None
) -> dict[str, set[Meaning]]:
    """Tags by file name. The arguments are those of `read_timed`."""
    table = open_table(path, ["filename", "event_label"], ["onset"], columns)
    if "onset" in table.columns:
        log.warning("%s: has times, which a weak split does not use. To use them, give it as strong_tsv.", path)
    tags: dict[str, set[Meaning]] = {}
    with _gathering(faults) as gathered:
        rows = list(table.rows(gathered))
        reader = TagReader(table, rows, names)
        for row in rows:
            with gathered.collecting():
                tags.setdefault(read_filename(row), set()).update(
                    names.meaning(tag, row.place) for tag in reader.labels(row)
                )
    return tags


def read_list(path: Path, columns: Mapping[str, str] | None = None, faults: Faults | None = None) -> list[str]:
    """File names, each once: a table's `filename` column, or else one name a line."""
    lines = read_lines(path)
    table = find_table(path, lines, ["filename"], named=columns)
    filenames = []
    with _gathering(faults) as gathered:
        plain = (Row(path, number, {"filename": line.strip()}) for number, line in enumerate(lines, 1) if line.strip())
        for row in table.rows(gathered) if table else plain:
            with gathered.collecting():
                filenames.append(read_filename(row))
    return list(dict.fromkeys(filenames))


def read_durations(path: Path) -> dict[str, float]:
    """Seconds by clip ID."""
    durations: dict[str, float] = {}
    with _gathering(None) as faults:
        for row in open_table(path, ["filename", "duration"]).rows(faults):
            with faults.collecting():
                seconds = row.seconds("duration")
                if seconds <= 0:
                    raise row.error(f"the duration, {seconds:g} s, is not positive.")
                if durations.setdefault(clip_id(read_filename(row)), seconds) != seconds:
                    raise row.error(f"{row.cells['filename']} already has another duration.")
    return durations


def ids_of(filenames: Iterable[str], origin: object) -> dict[str, str]:
    """File names by clip ID, which must tell them apart."""
    ids: dict[str, str] = {}
    with _gathering(None) as faults:
        for name in filenames:
            other = ids.setdefault(clip_id(name), name)
            if other != name:
                faults.add(InputError(f"{origin}: {other} and {name} differ only in their suffix. Rename one."))
    return ids


def write_strong(path: Path, events: Mapping[str, Iterable[Event]], *, soft: bool = False) -> None:
    """Write DESED's strong format. With `soft`, confidences get a column if any is under 1."""
    listed = {filename: list(in_file) for filename, in_file in events.items()}
    has_confidences = soft and any(event.confidence != 1 for in_file in listed.values() for event in in_file)
    columns = (*STRONG_COLUMNS, "confidence") if has_confidences else STRONG_COLUMNS
    rows: list[tuple[object, ...]] = []
    for filename, in_file in listed.items():
        for onset, offset, label, confidence in in_file:
            rows.append((filename, round(onset, TIME_DECIMALS), round(offset, TIME_DECIMALS), label, confidence))
        if not in_file:
            rows.append((filename, "", "", "", ""))
    write_table(path, columns, (row[: len(columns)] for row in rows))


def write_timed(path: Path, labels: Mapping[str, TimedLabels]) -> None:
    """Write what `read_timed` reads. Points become the unknown stretches around them."""
    rows = {}
    for filename, found in labels.items():
        unknown = [Event(*stretch, Mark.UNKNOWN.value) for stretch in found.doubtful]
        annotated = [Event(*stretch, Mark.ANNOTATED.value) for stretch in found.annotated]
        annotated += [event._replace(label=str(AnnotatedFor(event.label))) for event in found.annotated_for]
        rows[filename] = sorted({*found.events, *unknown, *annotated})
    write_strong(path, rows, soft=True)
