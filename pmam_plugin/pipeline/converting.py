"""Bringing a corpus's audio into the cache, at one sample rate."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pmam_plugin.audio.cache import CachedAudio, cached_audio, default_cache_dir
from pmam_plugin.corpus.contents import Corpus
from pmam_plugin.training.processes import Cluster

THREADS = 4


def convert_audio(corpus: Corpus, sample_rate: int, cluster: Cluster) -> dict[Path, CachedAudio]:
    """Decode every file that is not in the cache yet, so that a bad one is found before training."""
    cache = cluster.settings.cache_dir or default_cache_dir()
    excerpts = {r.path: r.excerpts for split in corpus.splits.values() for r in split.recordings}
    paths = sorted(excerpts)
    own = cluster.share_of(paths)
    with ThreadPoolExecutor(THREADS) as pool:
        converted = pool.map(lambda path: cached_audio(path, sample_rate, cache, excerpts[path], corpus.channel), own)
        audio = list(cluster.progress(converted, "converting audio", total=len(own)))
    return dict(zip(paths, cluster.in_order(audio), strict=True))
