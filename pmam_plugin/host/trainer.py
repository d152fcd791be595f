"""What the stock mean teacher needs in order to train PMAM. Its losses, EMA and scoring stay its own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from pmam_plugin.config import Config
from pmam_plugin.files import CONFIG, replacing, write_json, write_text
from pmam_plugin.host.stock_model import StockMel, stock_detector
from pmam_plugin.pipeline.store.leakage import DATA_USE, DataUse, data_use_record
from pmam_plugin.prediction import Scorer
from pmam_plugin.training.mean_teacher import choose_trainable
from pmam_plugin.training.optimiser import adamw
from pmam_plugin.training.schedules import consistency_weight, learning_rate_factor

EXPORT_FOLDER = "pmam_model"


def pmam_trainer(stock_class: Any, config: Config, has_our_schedule: bool, uses: Sequence[DataUse] = ()) -> Any:
    """A subclass of the recipe's `SEDTask4`.

    Args:
        stock_class: That class.
        config: Gives the learning rates.
        has_our_schedule: Whether they and the consistency weight follow `config`'s phases, or else the recipe's ramp.
        uses: What the trained model will have heard, if that is known.
    """
    settings = config.finetune

    class PmamTask(stock_class):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            model = self.sed_student.model
            self.mel_spec = StockMel(model)
            if self.scheduler is not None:
                self.opt = adamw(choose_trainable(model, settings, "full"), settings.full.weight_decay, fused=False)
                self.scheduler["scheduler"].optimizer = self.opt

        def on_train_batch_start(self, _: Any, batch_number: int) -> None:
            """Set here, as Lightning resets the modes after validation, and the stock scheduler the learning rates."""
            head_epochs = settings.head.epochs
            if not has_our_schedule:
                head_epochs = min(head_epochs, self.trainer.max_epochs // 2)
            head_only = self.current_epoch < head_epochs
            for network in (self.sed_student, self.sed_teacher):
                # The stock EMA skips buffers, so the teacher must gather its own statistics as the student does.
                choose_trainable(network.train().model, settings, "head" if head_only else "full")
            self.sed_teacher.requires_grad_(False)
            if has_our_schedule:
                phase = settings.head if head_only else settings.full
                epoch = self.current_epoch + (batch_number + 1) / self.trainer.num_training_batches
                epoch -= 0 if head_only else head_epochs
                factor = learning_rate_factor(epoch, phase)
                self.hparams["training"]["const_max"] = consistency_weight(epoch, phase)
            else:
                factor = 1 if head_only else float(self.scheduler["scheduler"]._get_scaling_factor())
            for group in self.opt.param_groups:
                group["lr"] = (settings.head.rate if head_only else group["peak_lr"]) * factor

        def detect(self, mel: Tensor, model: Any, embeddings: Tensor | None = None, **masks: Tensor) -> Any:
            return model(mel, embeddings, **masks)

        def _unpack_batch(self, batch: list[Any]) -> list[Any]:
            return batch if self.sed_student.model.trunk.embedding_source == "files" else [*batch[:-1], None, batch[-1]]

        def apply_mixup(self, mel: Tensor, embeddings: Tensor | None, labels: Tensor, *rows: int) -> Any:
            """The stock method draws other pairs for the embeddings than for the mel, so they go through as one."""
            if embeddings is None:
                return super().apply_mixup(mel, None, labels, *rows)
            joined, _, labels = super().apply_mixup(
                torch.cat([mel.flatten(1), embeddings.flatten(1)], 1), None, labels, *rows
            )
            size = mel[0].numel()
            return joined[:, :size].reshape_as(mel), joined[:, size:].reshape_as(embeddings), labels

        def on_test_start(self) -> None:
            super().on_test_start()
            folder = Path(self.exp_dir) / EXPORT_FOLDER
            with replacing(folder) as draft:
                scorer = Scorer(self.sed_teacher.model, self.sed_teacher.decoding)
                stock_detector(scorer, self.hparams["net"]["median_filter"]).save(draft)
                write_text(draft / CONFIG, yaml.safe_dump(config.model_dump(mode="json")))
                if uses:
                    write_json(draft / DATA_USE, data_use_record(uses))
            print(f"The teacher is saved as a pmam_plugin model in {folder}")

    return PmamTask
