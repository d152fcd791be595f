"""Keeping the weights that validate best."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from safetensors import safe_open

from pmam_plugin.models.network import Network
from pmam_plugin.models.storage import save_weights

log = logging.getLogger(__name__)


class KeepBest(Callback):
    """Validates the teacher and the student. The best weights carry their own score, so that it survives a restart."""

    def __init__(self, path: Path, every: int, validate: Callable[[Network], float]) -> None:
        self.path = path
        self.every = every
        self.validate = validate

    def best(self) -> dict[str, Any]:
        """The `score` and the `epoch` of the kept weights, and which `model` they are."""
        with safe_open(self.path, "pt") as file:
            facts = file.metadata()
        return {"score": float(facts["score"]), "epoch": int(facts["epoch"]), "model": facts["model"]}

    def on_train_epoch_end(self, trainer: Trainer, phase: Any) -> None:
        epoch = trainer.current_epoch + 1
        if epoch % self.every and epoch != trainer.max_epochs:
            return
        scores = {}
        for name in ("teacher", "student"):
            model = getattr(phase, name)
            with phase.local_windows_of_this_phase(model):
                scores[name] = self.validate(model)
        log.info("  epoch %d, validation: teacher %.4f, student %.4f", epoch, *scores.values())
        if trainer.logger:
            trainer.logger.log_metrics({f"validation/{name}": s for name, s in scores.items()}, trainer.global_step)
        name = max(scores, key=scores.__getitem__)
        # A tie goes to the later epoch: while both score 0, more training is the better guess.
        if trainer.is_global_zero and (not self.path.exists() or scores[name] >= self.best()["score"]):
            facts = {"score": repr(scores[name]), "epoch": str(epoch), "model": name}
            save_weights(getattr(phase, name), self.path, facts)
