"""What the stock recipe needs to run on current libraries and without a GPU. None of it changes its maths."""

import functools
import importlib.util
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import soundfile
import torch
import torchaudio

from pmam_plugin.files import replacing
from pmam_plugin.models.convert.checkpoints import NUMPY_NUMBERS

BASELINE_EXTRA = ("codecarbon", "psds_eval", "sed_eval", "sed_scores_eval", "thop")  # what the recipe imports of it


def adapt_libraries() -> None:
    """Call it before the recipe imports anything."""
    if missing := [name for name in BASELINE_EXTRA if not importlib.util.find_spec(name)]:
        sys.exit(f"Error: The baseline needs {', '.join(missing)}. Install pmam_plugin with its [baseline] extra.")
    if not importlib.util.find_spec("desed"):  # the recipe uses it only to download PANNs
        sys.modules["desed"] = types.ModuleType("desed")
    torchaudio.load, torchaudio.save = _load_audio, _save_audio  # torchaudio's own need torchcodec and FFmpeg
    torch.serialization.add_safe_globals(NUMPY_NUMBERS)
    _adapt_psds_eval()


def _load_audio(path: str) -> tuple[torch.Tensor, int]:
    audio, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return torch.from_numpy(audio.T.copy()), rate


def _save_audio(path: str, audio: torch.Tensor, rate: int) -> None:
    soundfile.write(path, audio.T.numpy(), rate, "FLOAT")  # as torchaudio wrote float tensors


def _adapt_psds_eval() -> None:
    """Its `_auc` fails under NumPy 2.4 when it has to add the curve's end point, so we add that point first."""
    from psds_eval import PSDSEval

    area = PSDSEval._auc

    def with_end_point(x: np.ndarray, y: np.ndarray, max_x: float | None = None, decreasing_y: bool = False) -> float:
        if max_x is not None and max_x not in x:
            place = int(np.searchsorted(x, max_x))
            x, y = np.insert(x.astype(float), place, max_x), np.insert(y, place, y[max(place - 1, 0)])
        return area(x, y, max_x, decreasing_y)

    PSDSEval._auc = staticmethod(with_end_point)


def adapt_trainer(trainer_class: Any) -> None:
    """Changes the recipe's `SEDTask4` in place."""
    import pytorch_lightning

    lightning_2 = not pytorch_lightning.__version__.startswith("1.")
    initialise = trainer_class.__init__

    @functools.wraps(initialise)
    def with_usable_backend(self: Any, hparams: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        # The recipe reads this next. It only ever uses one device, where DataParallel does nothing.
        if hparams["training"].get("backend") in ("dp", None):
            hparams["training"]["backend"] = "auto" if lightning_2 else None
        initialise(self, hparams, *args, **kwargs)

    trainer_class.__init__ = with_usable_backend
    for hook in ("on_train_start", "on_test_start"):
        setattr(trainer_class, hook, _needing_no_gpu(getattr(trainer_class, hook)))
    trainer_class.on_test_end = _keep_raw_scores
    if lightning_2:
        end_validation = trainer_class.validation_epoch_end
        del trainer_class.validation_epoch_end
        trainer_class.on_validation_epoch_end = lambda self: end_validation(self, None)
        trainer_class.lr_scheduler_step = lambda self, scheduler, metric: scheduler.step()


def _keep_raw_scores(task: Any) -> None:
    """The recipe writes only filtered test scores, and cSEBB needs the raw ones."""
    import pandas as pd
    import sed_scores_eval

    from pmam_plugin.report.scored_folders import RAW_SCORES

    if not task.evaluation:
        names = pd.read_csv(task.hparams["data"]["test_tsv"], sep="\t")["filename"]
        clips = {Path(name).stem for name in names}
        raw = task.test_buffer_sed_scores_eval_unprocessed_teacher
        scores = {clip: table for clip, table in raw.items() if clip in clips}
        with replacing(Path(task.exp_dir, RAW_SCORES)) as draft:
            sed_scores_eval.io.write_sed_scores(scores, str(draft))


def _needing_no_gpu(hook: Callable[[Any], None]) -> Callable[[Any], None]:
    """These hooks tell CodeCarbon the current CUDA device, whether there is one or not."""

    @functools.wraps(hook)
    def adapted(self: Any) -> None:
        with mock.patch.object(torch.cuda, "current_device", lambda: self.device.index or 0):
            hook(self)

    return adapted
