"""Label files from spreadsheets, Audacity, Raven and BirdNET, as checked claims about recordings."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath

from pmam_plugin.audio.decoding import audio_header
from pmam_plugin.audio.finding import folded
from pmam_plugin.audio.readers.header import Header
from pmam_plugin.errors import Faults, InputError, some_of
from pmam_plugin.labels.claims import Claim, Label, by_recording
from pmam_plugin.labels.class_names import AnnotatedFor, ClassNames, Mark
from pmam_plugin.labels.desed import check_times, labels_of, read_event
from pmam_plugin.labels.events import Event
from pmam_plugin.labels.formats import LabelFile, Layout
from pmam_plugin.labels.matching import Catalogue, folders_of
from pmam_plugin.labels.sources import LabelFiles, Mention
from pmam_plugin.labels.suggestions import SuggestionRound, checked_labels, is_stretch, mistyped_mark
from pmam_plugin.labels.tables import Row
from pmam_plugin.labels.tags import TagReader

log = logging.getLogger(__name__)

Matched = list[tuple[Mention, Claim]]


class LabelReader:
    """Reads label files into claims about the recordings that are there.

    Args:
        catalogue: The recordings.
        names: Spells the classes, and collects them.
        earlier: What was read before. Labels stay with the recording that they first meant.
        channel: The one that is used, if they are not mixed.
        point_seconds: The length of the events in files that give only onsets.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        names: ClassNames,
        earlier: Sequence[Claim] = (),
        channel: int | None = None,
        point_seconds: float | None = None,
    ) -> None:
        self.catalogue = catalogue
        self.names = names
        self.channel = channel
        self.point_seconds = point_seconds or 0.0
        self.unmatched: set[str] = set()
        """Names in the labels that no recording has or had."""
        self.gone: set[str] = set()
        """Names in the labels of recordings that are no longer there."""
        self._faults = Faults()
        self._sources = LabelFiles(catalogue, self._faults, takes_onsets=bool(point_seconds))
        self._earlier = by_recording(earlier)
        self._earlier_by_stem = defaultdict(list)
        for claim in earlier:
            self._earlier_by_stem[PurePosixPath(claim.name).name].append(claim)
        self._on_other_channels: list[str] = []

    def read(self, sources: Mapping[Path, Layout]) -> list[list[Claim]]:
        """The claims of the ordinary files, and then of each round of suggestions. One error names all that is bad."""
        files: dict[Path, tuple[LabelFile, Path]] = {}
        for source, layout in sources.items():
            with self._faults.collecting():
                files |= {file.path: (file, source) for file in self._sources.files_in(source, layout)}
        ordinary: list[Mention] = []
        returned: dict[SuggestionRound | Path, list[Mention]] = defaultdict(list)
        with_marks = {source for file, source in files.values() if file.has_marks}
        for file, source in files.values():
            with self._faults.collecting():
                is_taken_out = file.has_marks or (source in with_marks and not file.rows)
                origin = self._sources.round_of(file.path) or (source if is_taken_out else None)
                (returned[origin] if origin else ordinary).extend(self._sources.mentions(file, source))
        steps = [self._ordinary(ordinary)]
        for origin, mentions in returned.items():
            steps.append(self._returned(mentions, origin if isinstance(origin, SuggestionRound) else None))
        self._refuse_empty_exports(steps, [origin for origin in returned if isinstance(origin, SuggestionRound)])
        self._faults.raise_any()
        if rows := self._on_other_channels:
            log.warning("%d selections are on other channels, and count as Unknown: %s.", len(rows), some_of(rows))
        return steps

    def _ordinary(self, mentions: Sequence[Mention]) -> list[Claim]:
        matched = self._matched(mentions, None)
        timed = self._timed_claims([pair for pair in matched if pair[1].is_timed], None)
        for claim in timed:
            self._check(claim)
        # Tags come second, as the timed classes show which commas belong to a name.
        return timed + self._tag_claims([pair for pair in matched if not pair[1].is_timed])

    def _returned(self, mentions: Sequence[Mention], own_round: SuggestionRound | None) -> list[Claim]:
        """Of a round's files, or with no round of files that were taken out of its folder."""
        for path in {mention.file.path for mention in mentions if not mention.file.is_timed}:
            self._faults.add(InputError(f"{path}: is among suggestions, but has no times. Keep it elsewhere."))
        claims = []
        for claim in self._timed_claims(self._matched([m for m in mentions if m.file.is_timed], own_round), own_round):
            with self._faults.collecting():
                if labels := checked_labels(claim, own_round.stretches[claim.name] if own_round else None):
                    claims.append(replace(claim, labels=labels))
                    self._check(claims[-1])
        if own_round and not self._faults:
            own_round.report_unchecked(claims)
        return claims

    def _matched(self, mentions: Sequence[Mention], own_round: SuggestionRound | None) -> Matched:
        matched = []
        for mention in mentions:
            with self._faults.collecting():
                if claim := self._empty_claim(mention, own_round):
                    matched.append((mention, claim))
        return matched if own_round else self._without_namesakes(matched)

    def _empty_claim(self, mention: Mention, own_round: SuggestionRound | None) -> Claim | None:
        """None if its recording is not there."""
        if own_round:
            mention = replace(mention, name=self._name_in_round(mention, own_round), has_foreign_folders=False)
        suggested = own_round.identities.get(mention.name) if own_round else None
        identity = self.catalogue.edited.get(suggested, suggested) if suggested else self._recording_of(mention)
        if identity and identity in self.catalogue.paths:
            return Claim(mention.file.path, mention.name, identity, mention.digest, mention.file.is_timed)
        if identity or own_round:
            self.gone.add(mention.name)
        elif mention.file.names_recordings:
            self.unmatched.add(mention.name)
        else:
            namesakes = some_of(self.catalogue.index.namesakes(mention.name))
            raise InputError(
                f"{mention.origin}: lies in another folder than {namesakes}, and may be about a recording that is "
                "gone. If it is not, give its own folder as labels."
            )
        return None

    def _name_in_round(self, mention: Mention, own_round: SuggestionRound) -> str:
        names = own_round.index.best(mention.name)
        if not names and own_round.identities:  # Raven writes the name that a recording has now
            identity = self._find(mention)
            names = [name for name, suggested in own_round.identities.items() if suggested == identity]
        if len(names) != 1:
            doubt = f"could be any of {some_of(names)}" if names else "was not suggested. Keep other labels elsewhere"
            raise InputError(f"{mention.origin}: '{mention.name}' {doubt}.")
        return names[0]

    def _recording_of(self, mention: Mention) -> str | None:
        """The recording that these labels were first read for, or else the one that has that name."""
        file, digest = mention.file, mention.digest
        namesakes = self._earlier_by_stem[PurePosixPath(mention.name).name]
        own = (c for c in namesakes if c.file == file.path and (c.name == mention.name or not file.names_recordings))
        bound = next(own, None)
        if bound and (bound.digest == digest or self._sources.round_of(file.path)):
            return bound.recording
        try:
            named = self._find(mention)
        except InputError:
            if not bound:
                raise
            named = None
        if named and any(claim.digest == digest for claim in self._earlier[named]):
            return named
        if not bound:
            moved = {
                c.recording for c in namesakes if (c.name, c.digest) == (mention.name, digest) and not c.file.exists()
            }
            return moved.pop() if mention.rows and len(moved) == 1 else named
        if named not in (None, bound.recording):
            raise InputError(
                f"{mention.origin}: the labels of '{mention.name}' have changed, and so has that name's recording. "
                "Label the new recording in another file, and call the earlier one by its present name."
            )
        return bound.recording

    def _find(self, mention: Mention) -> str | None:
        near = folders_of(mention.file.path.as_posix())[-2:]
        found = self.catalogue.find(mention.name, mention.origin, near)
        if found is None and mention.has_foreign_folders and PureWindowsPath(mention.name).root:
            found = self.catalogue.find(PurePosixPath(mention.name).name, mention.origin, near)
            if found:
                log.warning("%s: '%s' is matched by its file name alone.", mention.origin, mention.name)
        return found

    def _without_namesakes(self, matched: Matched) -> Matched:
        """Labels for north/1.wav and south/1.wav must not both go to the only 1.wav that is here."""
        folders = defaultdict(set)
        for mention, claim in matched:
            folders[claim.recording].update(folders_of(mention.name)[-1:])
        kept = []
        name_in_file: dict[tuple[Path, str], str] = {}
        for mention, claim in matched:
            path = self.catalogue.paths[claim.recording]
            own_folder = folded(path.absolute().parent.name)
            folder = folders_of(mention.name)[-1:]
            if folder and folder != [own_folder] and not self.catalogue.knows_folders_of(mention.name):
                if own_folder in folders[claim.recording]:
                    self.unmatched.add(mention.name)
                    continue
                other = name_in_file.setdefault((claim.file, claim.recording), mention.name)
                if folders_of(other)[-1:] != folder:
                    self._faults.add(InputError(f"{claim.file}: {path} could be '{other}' or '{mention.name}'."))
            kept.append((mention, claim))
        return kept

    def _timed_claims(self, matched: Matched, own_round: SuggestionRound | None) -> list[Claim]:
        """One for each file and recording."""
        self._refuse_running_times(matched)
        claims: dict[tuple[Path, str], Claim] = {}
        for mention, empty in matched:
            claim = claims.setdefault((empty.file, empty.recording), empty)
            header = self._header(claim)
            for row in mention.rows:
                with self._faults.collecting():
                    if label := self._label(row, mention.file, header, own_round):
                        if rest := self._rest(label, row, mention, header, own_round):
                            claims.setdefault(
                                (rest.file, rest.recording), replace(rest, labels=[])
                            ).labels += rest.labels
                        claim.labels.append(_within_recording(label, row, mention.file, header))
            if (only := mention.file.only_class) and not any(is_stretch(label.text) for label in claim.labels):
                claim.labels.append(Label(0.0, header.duration, str(AnnotatedFor(only))))
        return list(claims.values())

    def _label(self, row: Row, file: LabelFile, header: Header, own_round: SuggestionRound | None) -> Label | None:
        event = read_event(row, self.names)
        if event is None:
            return None
        onset, offset = (time / file.units_a_second(header) for time in event[:2])
        if file.has_onsets_only:
            offset += self.point_seconds
        text = event.label
        channels = (self.channel, own_round.channel if own_round else self.channel)
        has_channel = self.channel and file.program == "raven" and row.has("channel") and not is_stretch(text)
        if has_channel and row.number("channel") not in channels:
            self._on_other_channels.append(row.place)
            text = Mark.UNKNOWN.value
        return Label(onset, offset, text, event.confidence, row.line)

    def _rest(
        self, label: Label, row: Row, mention: Mention, header: Header, own_round: SuggestionRound | None
    ) -> Claim | None:
        """The part of a Raven selection that runs on into the next file."""
        if not _runs_on(row) or label.offset <= header.duration:
            return None
        claim = self._empty_claim(replace(mention, name=row.cells["end_file"].replace("\\", "/")), own_round)
        return claim and replace(claim, labels=[label._replace(onset=0.0, offset=label.offset - header.duration)])

    def _tag_claims(self, matched: Matched) -> list[Claim]:
        readers: dict[Path, TagReader] = {}
        for mention, claim in matched:
            file = mention.file
            if file.table and file.path not in readers:
                readers[file.path] = TagReader(file.table, file.rows, self.names)
            for row in mention.rows:
                with self._faults.collecting():
                    for text in readers[file.path].labels(row):
                        self.names.meaning(text, row.place)
                        claim.labels.append(Label(0.0, 0.0, text, line=row.line))
        return [claim for _, claim in matched]

    def _check(self, claim: Claim) -> None:
        header = self._header(claim)
        for label in claim.labels:
            with self._faults.collecting():
                place = claim.place(label)
                meaning = self.names.meaning(label.text, place)
                if (meaning is Mark.UNWANTED or isinstance(meaning, str)) and (mark := mistyped_mark(label.text)):
                    raise InputError(f"{place}: '{label.text}' would be taken for a class. Did you mean '{mark}'?")
                found = labels_of(Event(*label[:4]), self.names, place)
                check_times(found, self.catalogue.paths[claim.recording], header, place)

    def _header(self, claim: Claim) -> Header:
        return audio_header(self.catalogue.paths[claim.recording])

    def _refuse_empty_exports(self, steps: Sequence[Sequence[Claim]], rounds: Sequence[SuggestionRound]) -> None:
        """A file with no rows means no events, unless its recording had labels or suggestions."""
        suggested = {identity for one in rounds for identity in one.identities.values()}
        for claim in steps[0]:
            own = [earlier for earlier in self._earlier[claim.recording] if earlier.file == claim.file]
            is_in_doubt = any(earlier.labels for earlier in own) or (not own and claim.recording in suggested)
            if not claim.digest and is_in_doubt:
                advice = f"If it has no events, label all of it {Mark.ANNOTATED.value}."
                self._faults.add(InputError(f"{claim.file}: is empty, but had labels or suggestions. {advice}"))

    def _refuse_running_times(self, matched: Matched) -> None:
        """Without `File Offset`, a Raven table's times for a second file may count from the start of the first."""
        starts: dict[Path, list[tuple[float, str]]] = defaultdict(list)
        for mention, claim in matched:
            table = mention.file.table
            if table and table.is_from_raven and "file_offset" not in table.columns:
                with self._faults.collecting():
                    onsets = [row.seconds("onset") for row in mention.rows if row.has("onset")]
                    starts[table.path] += [(min(onsets), claim.recording)] if onsets else []
        for path, found in starts.items():
            if len(found) > 1:
                (_, first), (second_start, _) = sorted(found)[:2]
                header = audio_header(self.catalogue.paths[first])
                if second_start >= header.duration * header.time_expansion:
                    advice = "In Raven, add the measurement File Offset and save the table again."
                    self._faults.add(
                        InputError(f"{path}: its times seem to run on from one file to the next. {advice}")
                    )


def _runs_on(row: Row) -> bool:
    begin, end = (PureWindowsPath(row.cells.get(column, "")).name for column in ("filename", "end_file"))
    return row.has("end_file") and begin != end


def _within_recording(label: Label, row: Row, file: LabelFile, header: Header) -> Label:
    """Cut short at the recording's end where the format explains an overrun. BirdNET pads its last window."""
    may_overrun = _runs_on(row) or file.has_onsets_only or (file.program == "birdnet" and not header.cut_off)
    return (
        label._replace(offset=header.duration)
        if may_overrun and label.onset < header.duration < label.offset
        else label
    )
