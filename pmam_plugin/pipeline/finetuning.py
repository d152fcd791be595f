"""The stages that need labels: the classifier alone, then the whole model."""

from pathlib import Path

from pmam_plugin.config import Config
from pmam_plugin.data.clips import Clips
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.data.sources import TRAINING_SPLITS
from pmam_plugin.files import fingerprint
from pmam_plugin.inference import Detector
from pmam_plugin.models.pmam import Pmam
from pmam_plugin.models.storage import load_model, load_trunk, load_weights, save_model
from pmam_plugin.pipeline.audio import LoadedCorpus
from pmam_plugin.pipeline.pretraining import TRUNK
from pmam_plugin.pipeline.scoring import MODEL, VALIDATION_SPLITS, validation_score, validation_splits
from pmam_plugin.pipeline.stages import Facts, RunFolder, Stage
from pmam_plugin.training.loop import fit
from pmam_plugin.training.mean_teacher import MeanTeacher, PhaseName
from pmam_plugin.training.selection import KeepBest

PHASES: tuple[PhaseName, ...] = ("head", "full")


def finetune(run: RunFolder, config: Config, data: LoadedCorpus, clips: Clips, trunk: Stage) -> Stage:
    stage = trunk
    for phase in PHASES:
        if getattr(config.finetune, phase).epochs:
            stage = _phase(run, config, data, clips, stage, phase)
    return stage


def _phase(
    run: RunFolder, config: Config, data: LoadedCorpus, clips: Clips, previous: Stage, phase: PhaseName
) -> Stage:
    settings, cluster, name = config.finetune, run.cluster, f"finetune-{phase}"

    def work(folder: Path) -> Facts:
        if (previous.folder / MODEL).exists():
            model = load_model(previous.folder / MODEL)
        else:
            model = Pmam(load_trunk(previous.folder / TRUNK), data.corpus.classes)
        pools = [(clips.positions[split], size) for split, size in settings.batch if size and split in clips.positions]
        plan = BatchPlan(pools, int(fingerprint(config.seed, name), 16), cluster.rank, cluster.world)
        module = MeanTeacher(model, settings, phase, clips, plan)
        keep_best = KeepBest(
            folder / "best.safetensors",
            settings.validate_every,
            lambda candidate: validation_score(Detector(candidate, config.decode), data),
        )
        validating = bool(validation_splits(data.corpus))
        fit(module, cluster, label=name, folder=folder, logs=run.logs(folder), callbacks=[keep_best] * validating)

        def save() -> Facts:
            if validating:
                load_weights(module.teacher, keep_best.path)
            save_model(module.teacher, folder / MODEL)
            return keep_best.best() if validating else {"epoch": module.settings.epochs, "model": "teacher"}

        return cluster.on_main(save)

    inputs = {
        "start": previous.id,
        "data": data.labelled_fingerprint([*TRAINING_SPLITS, *VALIDATION_SPLITS]),
        "settings": settings.model_dump(exclude=set(PHASES) - {phase}),
        "decode": config.decode.model_dump(),
        "precision": config.runtime.precision,
        "processes": cluster.world,
    }
    return run.stage(name, inputs, work)
