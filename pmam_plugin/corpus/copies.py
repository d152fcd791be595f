"""Finding the recordings that would carry held-out sound into training."""

from collections.abc import Mapping
from pathlib import Path

from pmam_plugin.audio.cache import CachedAudio
from pmam_plugin.corpus.reading import Corpus, Recording


def find_copies(corpus: Corpus, converted: Mapping[Path, CachedAudio]) -> dict[str, list[Recording]]:
    """By split, the recordings that are copies of one held out from it."""
    return corpus.copies({path: audio.digest for path, audio in converted.items()})
