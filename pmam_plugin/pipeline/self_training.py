"""A first model's frame scores, as strong labels for the clips that have none."""

from pathlib import Path

from torch import Tensor

from pmam_plugin.data.batch import Batch
from pmam_plugin.data.clips import Clips
from pmam_plugin.models.storage import load_model
from pmam_plugin.pipeline.loaded_corpus import LoadedCorpus
from pmam_plugin.pipeline.scoring import MODEL
from pmam_plugin.pipeline.stages import RunFolder, Stage

# On the logits. Mixup leaves a model unsure of sounds that are there, and a student should be surer than its teacher.
SHARPENING, BIAS = 1.5, 0.5


def pseudo_strong_labels(run: RunFolder, data: LoadedCorpus, clips: Clips, teacher: Stage) -> Stage:
    def work(folder: Path) -> None:
        model = load_model(teacher.folder / MODEL).to(run.cluster.device).eval()

        def label(batch: Batch) -> Tensor:
            mel, batch = model.trunk.inputs(batch)
            return (model.detect_in(mel, batch.valid, batch.embeddings).logits * SHARPENING + BIAS).sigmoid()

        data.store(clips, range(len(clips)), folder, "pseudo", label)

    return run.stage("pseudo-strong", {"teacher": teacher.id}, work)
