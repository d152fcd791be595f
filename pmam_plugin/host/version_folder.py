"""The stock trainer's `version_N` folder. An interrupted run goes on in its own, and never in another's."""

import itertools
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pmam_plugin.config.common import Tree
from pmam_plugin.files import read_versioned, write_json
from pmam_plugin.host.saved_run import RECORD, RECORD_FORMAT
from pmam_plugin.report.scored_folders import RAW_SCORES

COMMAND = "command.json"
COMMAND_FORMAT = 1
LAST = "last.ckpt"
REQUEUE_CHECKPOINTS = "hpc_ckpt_*.ckpt"  # Lightning's name for them


@dataclass(frozen=True)
class VersionFolder:
    """One run's folder, inside the log folder."""

    path: Path

    @classmethod
    def new(cls, log_dir: Path) -> "VersionFolder":
        """Make the next one. Runs that start at the same moment get different ones."""
        numbers = itertools.count(max(_numbered(log_dir), default=-1) + 1)
        while True:
            with suppress(FileExistsError):
                path = log_dir / f"version_{next(numbers)}"
                path.mkdir(parents=True)
                return cls(path)

    @classmethod
    def holding(cls, checkpoint: Path) -> "VersionFolder | None":
        """None if the checkpoint lies elsewhere."""
        folder = checkpoint.absolute().parent
        return cls(folder) if folder in _numbered(folder.parent).values() else None

    @classmethod
    def of_earlier_attempt(cls, log_dir: Path, command: str) -> "VersionFolder | None":
        """Where the command with that fingerprint ran before SLURM requeued this job, or was stopped for a requeue."""
        for _, path in sorted(_numbered(log_dir).items(), reverse=True):
            earlier = cls(path)._last_attempt()
            if earlier.get("command") != command:
                continue
            was_this_job = "SLURM_RESTART_COUNT" in os.environ and earlier["job"] == os.environ.get("SLURM_JOB_ID")
            if was_this_job or (any(path.glob(REQUEUE_CHECKPOINTS)) and not cls(path).is_finished):
                return cls(path)
        return None

    @property
    def is_finished(self) -> bool:
        """Whether its test has ended."""
        return (self.path / RAW_SCORES).is_dir()

    def checkpoint_of(self, command: str) -> Path | None:
        """The newest checkpoint, if that command has run here before."""
        if self._last_attempt().get("command") != command:
            return None
        return max(self.path.glob("*.ckpt"), key=lambda path: path.stat().st_mtime_ns, default=None)

    def record_command(self, command: str) -> None:
        """For `of_earlier_attempt`."""
        job = os.environ.get("SLURM_JOB_ID")
        write_json(self.path / COMMAND, {"format": COMMAND_FORMAT, "command": command, "job": job})

    def _last_attempt(self) -> Tree:
        return read_versioned(self.path / COMMAND, COMMAND_FORMAT) if (self.path / COMMAND).exists() else {}

    def use_in(self, recipe: Tree, record: Tree, most_steps: int | None) -> None:
        """Make the recipe write here, with `record` in each checkpoint and `most_steps` in an epoch."""
        lightning = recipe["pl"]
        logger = recipe["TensorBoardLogger"](self.path.parent, "", int(self.path.name.removeprefix("version_")))

        def trainer(**options: Any) -> Any:
            if most_steps:
                options["limit_train_batches"] = most_steps * options["accumulate_grad_batches"]
            # Under SLURM, Lightning loads any requeue checkpoint that it finds in `default_root_dir`.
            return lightning.Trainer(**options | {"logger": logger}, default_root_dir=self.path)

        recipe["pl"] = SimpleNamespace(**vars(lightning) | {"Trainer": trainer})
        recipe["TensorBoardLogger"] = lambda *_: logger
        recipe["SEDTask4"] = _resumable(recipe["SEDTask4"], self.path, record)


def _numbered(log_dir: Path) -> dict[int, Path]:
    matches = {path: re.fullmatch(r"version_(\d+)", path.name) for path in log_dir.glob("version_*")}
    return {int(match[1]): path for path, match in matches.items() if match}


def _resumable(stock_class: Any, folder: Path, record: Tree) -> Any:
    class ResumableTask(stock_class):
        def on_save_checkpoint(self, checkpoint: Tree) -> None:
            super().on_save_checkpoint(checkpoint)
            checkpoint.setdefault(RECORD, {}).update(record, format=RECORD_FORMAT)

        def on_load_checkpoint(self, checkpoint: Tree) -> None:
            """Lightning forgets the best epoch's score unless the run's folder is where it was."""
            keeper, resumed = self.trainer.checkpoint_callback, Path(self.trainer.ckpt_path)
            state = checkpoint["callbacks"].get(keeper.state_key, {})
            if not state.get("best_model_path"):
                return
            was = Path(state["best_model_path"])
            if best := next(filter(Path.is_file, [resumed.with_name(was.name), was]), None):
                name = str(best.resolve())
                state.update(dirpath=keeper.dirpath, last_model_path=str(Path(keeper.dirpath, LAST)))
                state.update(best_model_path=name, kth_best_model_path=name, best_k_models={name: state["kth_value"]})
            else:
                print(f"The best epoch so far, {was}, is gone. The best of the remaining epochs will be tested.")
                state.update(dirpath=None, best_model_path=str(resumed))

        def on_train_end(self) -> None:
            super().on_train_end()
            self.trainer.save_checkpoint(folder / LAST)  # Lightning 2.6 writes it only with each new best epoch

        def on_fit_end(self) -> None:
            for outdated in folder.glob(REQUEUE_CHECKPOINTS):  # the test would load one in place of the best epoch
                outdated.unlink()

    return ResumableTask
