"""A first model's frame scores, as strong labels wherever the corpus has none."""

from functools import partial
from pathlib import Path

from torch import Tensor

from pmam_plugin.corpus.contents import Corpus
from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clip_arrays import ShardedArrays
from pmam_plugin.data.clips import Clips
from pmam_plugin.data.relabelling import with_own_labels
from pmam_plugin.models.network import Network
from pmam_plugin.models.storage import load_model
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.stages import MODEL, Stage
from pmam_plugin.pipeline.storing import store_arrays

# On the logits. Mixup leaves a model unsure of sounds that are there, and a student should be surer than its teacher.
SHARPENING = 1.5
BIAS = 0.5


def has_gaps(corpus: Corpus) -> bool:
    """Whether some training audio has no strong labels."""
    recordings = (recording for name in corpus.with_role("training") for recording in corpus.splits[name].recordings)
    return any(recording.events is None or recording.unjudged for recording in recordings)


def pseudo_strong_labels(run: RunContext, labeller: Stage) -> Stage:
    """The stage that holds the labeller's frame scores for every training clip."""
    return run.stage("pseudo-strong", {"teacher": labeller.id}, partial(_store_labels, run, labeller))


def self_labelled_clips(clips: Clips, labels: Stage) -> Clips:
    """The training clips, with that stage's labels in their gaps."""
    return clips.with_arrays(pseudo=ShardedArrays(labels.folder, "pseudo")).relabelled(with_own_labels)


def _store_labels(run: RunContext, labeller: Stage, folder: Path) -> None:
    model = load_model(labeller.folder / MODEL).to(run.cluster.device).eval()
    clips = run.clips()
    store_arrays(run, clips, range(len(clips)), ShardedArrays(folder, "pseudo"), partial(_frame_labels, model))


def _frame_labels(model: Network, batch: Batch) -> Tensor:
    return (model.detect_batch(batch).logits * SHARPENING + BIAS).sigmoid()
