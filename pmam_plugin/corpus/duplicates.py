"""Finding the recordings that would carry held-out sound into training."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from pmam_plugin.audio.cache import CachedAudio
from pmam_plugin.audio.finding import clip_id, folded
from pmam_plugin.audio.identity import THREADS
from pmam_plugin.audio.similarity import NEIGHBOURS, alike_sketches, same_recording, sketch_of
from pmam_plugin.corpus.corpus import Corpus, Recording
from pmam_plugin.corpus.splits import LEAST_HELD_OUT_FIRST
from pmam_plugin.terminal import progress

DESED_NAME = re.compile(r"Y([\w-]{11})_(\d+\.\d{3})_(\d+\.\d{3})", re.ASCII)
PUBLIC_NAME = re.compile(r"([\w-]{11})_(\d{1,5})_(\d{1,5})", re.ASCII)  # as in DESED's public evaluation set


class AudioSetExcerpt(NamedTuple):
    """The seconds of a video that a clip was cut from."""

    video: str
    onset: float
    offset: float
    is_certain: bool
    """False for a form of name that another recording could have by chance."""

    def overlaps(self, other: "AudioSetExcerpt") -> bool:
        """Whether the two names prove that their clips share some sound."""
        is_same_video = self.video == other.video and (self.is_certain or other.is_certain)
        return is_same_video and self.onset < other.offset and other.onset < self.offset


def audioset_excerpt(name: str) -> AudioSetExcerpt | None:
    """What a file name or clip ID such as `Y0KarxIguv18_180.000_190.000` says. None for any other name."""
    stem = clip_id(name.rpartition("/")[2])
    parts = DESED_NAME.fullmatch(stem) or PUBLIC_NAME.fullmatch(stem)
    if not parts:
        return None
    return AudioSetExcerpt(parts[1], float(parts[2]), float(parts[3]), is_certain=parts.re is DESED_NAME)


def find_copies(corpus: Corpus, converted: Mapping[Path, CachedAudio] | None = None) -> dict[str, list[Recording]]:
    """By split, the recordings that are copies of one held out from it.

    Args:
        corpus: Its training splits are compared with validation and test, and validation with test.
        converted: Saves reading the files that are in the cache.
    """
    by_role = [corpus.recordings_with_role(role) for role in LEAST_HELD_OUT_FIRST]
    if sum(map(bool, by_role)) < 2:
        return {}
    paths = [recording.path for recordings in by_role for recording in recordings]
    sketches = {path: audio.sketch for path, audio in (converted or {}).items()}
    sketches |= sketch_all([path for path in paths if path not in sketches], corpus.channel)
    found = {}
    for tier, role in enumerate(LEAST_HELD_OUT_FIRST):
        held_out = [recording.path for recordings in by_role[tier + 1 :] for recording in recordings]
        copied = originals_of([recording.path for recording in by_role[tier]], held_out, sketches, corpus.channel)
        for name in corpus.with_role(role):
            found[name] = [recording for recording in corpus.splits[name].recordings if recording.path in copied]
    return {name: copies for name, copies in found.items() if copies}


def sketch_all(paths: Sequence[Path], channel: int | None = None) -> dict[Path, bytes]:
    """Each file's sketch, for `originals_of`."""
    with ThreadPoolExecutor(THREADS) as pool:
        sketches = pool.map(lambda path: sketch_of(path, channel), paths)
        return dict(zip(paths, progress(sketches, "sketching", total=len(paths)), strict=True))


def originals_of(
    paths: Sequence[Path], originals: Sequence[Path], sketches: Mapping[Path, bytes], channel: int | None = None
) -> dict[Path, list[Path]]:
    """For each of `paths` that is a copy of other files among `originals`, some of those.

    An AudioSet name is proof, as it gives the video and the seconds. Otherwise the sound decides: a shared name, or a
    like sketch, only says which files to compare.
    """
    index = _NameIndex(originals)
    alike = alike_sketches([sketches[path] for path in paths], [sketches[path] for path in originals], NEIGHBOURS + 1)

    def confirmed(path: Path, neighbours: Iterable[int]) -> list[Path]:
        candidates = dict.fromkeys([*index.namesakes(path)[:NEIGHBOURS], *(originals[at] for at in neighbours)])
        return index.same_excerpt(path) or [
            other for other in candidates if other != path and same_recording(path, other, channel)
        ]

    with ThreadPoolExecutor(THREADS) as pool:
        found = progress(pool.map(confirmed, paths, alike), "looking for copies", total=len(paths))
        return {path: others for path, others in zip(paths, found, strict=True) if others}


class _NameIndex:
    def __init__(self, paths: Collection[Path]) -> None:
        self._by_stem = defaultdict(list)
        self._by_video: dict[str, dict[Path, AudioSetExcerpt]] = defaultdict(dict)
        for path in paths:
            self._by_stem[folded(path.stem)].append(path)
            if excerpt := audioset_excerpt(path.name):
                self._by_video[excerpt.video][path] = excerpt

    def namesakes(self, path: Path) -> list[Path]:
        return self._by_stem.get(folded(path.stem), [])

    def same_excerpt(self, path: Path) -> list[Path]:
        excerpt = audioset_excerpt(path.name)
        if excerpt is None:
            return []
        of_video = self._by_video.get(excerpt.video, {})
        return [other for other, theirs in of_video.items() if other != path and excerpt.overlaps(theirs)]
