"""Running a phase under Lightning, with a progress bar, logs, and a checkpoint after every epoch."""

import logging
import signal
import tempfile
import threading
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from pmam_plugin.config.runtime import RuntimeSettings
from pmam_plugin.errors import InputError
from pmam_plugin.files import replacing
from pmam_plugin.kernels.switch import speedups
from pmam_plugin.training.cluster.processes import Cluster
from pmam_plugin.training.phase import Phase

CHECKPOINT = "last.ckpt"
_PRECISIONS: dict[str, Any] = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


class _Progress(Callback):
    """One bar for the whole phase, so that the time remaining is the phase's."""

    def __init__(self, cluster: Cluster, label: str) -> None:
        self.cluster = cluster
        self.label = label

    def on_train_start(self, trainer: Trainer, phase: Any) -> None:
        total = phase.settings.epochs * phase.steps_per_epoch
        self.bar = self.cluster.progress(None, self.label, total=total, initial=trainer.global_step, smoothing=0)

    def on_train_batch_end(self, trainer: Trainer, phase: Any, *_: Any) -> None:
        if phase.figures:
            self.bar.set_postfix(epoch=trainer.current_epoch + 1, loss=f"{phase.figures['loss']:.4f}", refresh=False)
        self.bar.update()

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()


class _Checkpoint(Callback):
    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_epoch_end(self, trainer: Trainer, _: Any) -> None:
        trainer.save_checkpoint(self.path, weights_only=False)


class _WholeOrNothing(TorchCheckpointIO):
    """Lightning's own writer goes through memory and the temporary folder, and a kill can leave half a file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as draft, draft.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # which is how torch reports a full disk
                raise error.__context__ or error from None


class _EndsOnSigterm(Callback):
    """Lightning's handler starts a broadcast that the other processes never join. Our files survive a sudden end."""

    def __init__(self) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, *_: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self.handler or signal.SIG_DFL)


class _Labelled(Logger):
    """One phase's view of a logger that a whole run shares. Its figures are named as in `finetune-full/train/loss`."""

    name = version = None

    def __init__(self, shared: Logger, label: str) -> None:
        self.shared = shared
        self.label = label

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.shared.log_metrics({f"{self.label}/{name}": value for name, value in metrics.items()}, step)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """A phase has none."""

    def finalize(self, status: str) -> None:
        self.shared.finalize(status)


def fit(
    phase: Phase,
    cluster: Cluster | None = None,
    *,
    label: str = "training",
    folder: str | Path | None = None,
    logs: str | Path | None = None,
    logger: Logger | None = None,
    callbacks: Sequence[Callback] = (),
) -> None:
    """Train a phase to its last epoch.

    Args:
        phase: Such as a `MaskedPrediction` or a `MeanTeacher`. It is changed in place.
        cluster: The devices, such as `Cluster(RuntimeSettings(gpus=2))`. By default one GPU, or else the CPU.
        label: For the progress bar, and for the figures' names in the cluster's logger.
        folder: Gets a checkpoint after each epoch. Training continues from the one there, and from no other.
        logs: A folder for TensorBoard.
        logger: Any of Lightning's loggers, such as a `WandbLogger`.
        callbacks: More of Lightning's callbacks.
    """
    cluster = cluster or Cluster(RuntimeSettings())
    if (phase.plan.rank, phase.plan.world) != (cluster.rank, cluster.world):  # all would train on the same clips
        raise InputError("The BatchPlan needs rank=cluster.rank and world=cluster.world.")
    phase.runtime = cluster.settings
    phase.workers = cluster.workers
    loggers = [logger] if logger else []
    if logs:
        loggers.append(TensorBoardLogger(Path(logs).parent, Path(logs).name, version="", default_hp_metric=False))
    if cluster.logger:
        loggers.append(_Labelled(cluster.logger, label))
    checkpoint = Path(folder, CHECKPOINT) if folder else None
    all_callbacks = [_EndsOnSigterm(), _Progress(cluster, label), *callbacks]
    if checkpoint:
        all_callbacks.append(_Checkpoint(checkpoint))
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with speedups(cluster.settings.speedups), warnings.catch_warnings(), tempfile.TemporaryDirectory() as empty_folder:
        # Lightning's advice on workers, idle GPUs and frozen modules concerns choices that are made on purpose.
        warnings.filterwarnings("ignore", module="lightning")
        warnings.filterwarnings("ignore", "TensorFloat32")  # and so does the compiler's on what stays in fp32
        trainer = Trainer(
            **cluster.hardware,
            strategy=DDPStrategy(find_unused_parameters=True) if cluster.world > 1 else "auto",
            precision=_PRECISIONS[cluster.precision],
            benchmark=cluster.device.type == "cuda",  # cuDNN's first guess for the first convolution is a poor one
            max_epochs=phase.settings.epochs,
            logger=loggers or False,
            callbacks=all_callbacks,
            plugins=[_WholeOrNothing(), *cluster.plugins()],
            default_root_dir=empty_folder,  # under SLURM, Lightning loads any hpc_ckpt file that it finds there
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
            reload_dataloaders_every_n_epochs=1,
        )
        try:
            trainer.fit(phase, ckpt_path=checkpoint if checkpoint and checkpoint.exists() else None, weights_only=True)
        except SIGTERMException:  # it came before the first step
            raise SystemExit(128 + signal.SIGTERM) from None  # Lightning's exit would look like success
