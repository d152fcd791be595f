"""The earlier face of the run context, until scoring.py and reporting.py take the context itself."""

from types import SimpleNamespace
from typing import Any

from pmam_plugin.evaluation.scores import Scores, average
from pmam_plugin.pipeline.context import RunContext


class LoadedCorpus:
    def __init__(self, run: RunContext) -> None:
        self.run = run
        files = run.embedding_files
        self.stored: Any = files and SimpleNamespace(read=lambda path: files.places[path].read())

    def __getattr__(self, name: str) -> Any:
        return getattr(self.run, name)

    def clips(self, _: object, splits: Any) -> Any:
        return self.run.clips(splits)

    def pretraining(self, rounds: Any) -> Any:
        run = self.run
        return SimpleNamespace(
            data=self, run=run.folder, clips=run.clips(), rounds=rounds, cluster=run.cluster, config=run.config
        )

    def score(self, detector: Any, split: str) -> dict[str, Scores]:
        recordings, cluster = self.run.corpus.splits[split].recordings, self.run.cluster
        rows, by_member = cluster.share_of(range(len(recordings))), []
        for scorer in detector.members:
            run = self.run.suited_to(scorer.model.trunk)
            scorer.model.to(cluster.device)
            scorer.precision, scorer.batch_size = cluster.precision, cluster.inference_batch
            stored = run.whole_embeddings(split)
            streams = (run.audio[recordings[row].path].blocks() for row in rows)
            embeddings = (stored.read([row])[0].numpy() for row in rows) if stored else None
            by_member.append(list(scorer.score_streams(streams, embeddings)))
        scores = cluster.in_order([average(members) for members in zip(*by_member, strict=True)])
        return dict(sorted(zip((recording.id for recording in recordings), scores, strict=True)))
