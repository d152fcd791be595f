"""Keeping the weights that validate best."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Callback, Trainer
from safetensors import safe_open
from torch import Tensor

from pmam_plugin.models.network import Network
from pmam_plugin.models.storage import copy_state, save_state

log = logging.getLogger(__name__)

Score = float | Callable[[], float]


class _Candidate(NamedTuple):
    score: Score
    weights: dict[str, Tensor]


class _Pending(NamedTuple):
    epoch: int
    step: int
    scores: Future[dict[str, float]]


@dataclass(eq=False)
class KeepBest(Callback):
    """Validates the teacher and the student. The best weights carry their own score, so that it survives a restart."""

    path: Path  # of those weights
    every: int  # epochs between validations; the last is always validated
    validate: Callable[[Network], Score]  # gives a score, or a function that works it out without the network
    in_background: bool = False  # leave that function to a thread while the next epoch trains, so a GPU does not wait
    _pending: _Pending | None = None

    def best(self) -> dict[str, Any]:
        """The `score` and the `epoch` of the kept weights, and which `model` they are."""
        with safe_open(self.path, "pt") as file:
            metadata = file.metadata()
        return {"score": float(metadata["score"]), "epoch": int(metadata["epoch"]), "model": metadata["model"]}

    def on_train_start(self, trainer: Trainer, phase: Any) -> None:
        # A run may have stopped while its checkpoint's epoch was still being scored. No earlier one can be left.
        epochs_done = trainer.global_step // phase.steps_per_epoch
        if self.in_background and epochs_done and epochs_done % self.every == 0:
            self._start(trainer, phase, epochs_done)

    def on_train_epoch_end(self, trainer: Trainer, phase: Any) -> None:
        self._finish(trainer)
        epoch = trainer.current_epoch + 1
        is_last = epoch == trainer.max_epochs
        if is_last or epoch % self.every == 0:
            self._start(trainer, phase, epoch)
        if is_last or not self.in_background:
            self._finish(trainer)

    def _start(self, trainer: Trainer, phase: Any, epoch: int) -> None:
        candidates = {}
        for name in ("teacher", "student"):
            model = getattr(phase, name)
            with phase.local_windows_of_this_phase(model):
                candidates[name] = _Candidate(self.validate(model), copy_state(model))
        thread = ThreadPoolExecutor(1)
        scores = thread.submit(self._choose, candidates, epoch, may_write=trainer.is_global_zero)
        thread.shutdown(wait=False)
        self._pending = _Pending(epoch, trainer.global_step, scores)

    def _choose(self, candidates: dict[str, _Candidate], epoch: int, *, may_write: bool) -> dict[str, float]:
        scores = {name: score() if callable(score) else score for name, (score, _) in candidates.items()}
        name = max(scores, key=scores.__getitem__)
        # A tie goes to the later epoch: while both score 0, more training is the better guess.
        if may_write and (not self.path.exists() or scores[name] >= self.best()["score"]):
            metadata = {"score": repr(scores[name]), "epoch": str(epoch), "model": name}
            save_state(candidates[name].weights, self.path, metadata)
        return scores

    def _finish(self, trainer: Trainer) -> None:
        if self._pending is None:
            return
        pending = self._pending
        self._pending = None
        scores = pending.scores.result()
        log.info("  epoch %d, validation: teacher %.4f, student %.4f", pending.epoch, *scores.values())
        for logger in trainer.loggers:
            logger.log_metrics({f"validation/{name}": score for name, score in scores.items()}, pending.step)
