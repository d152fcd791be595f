"""What the stock mean teacher needs in order to train PMAM. Its losses, EMA and scoring stay its own."""

from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from pmam_plugin.config import Config
from pmam_plugin.config.common import Tree
from pmam_plugin.files import CONFIG, replacing, write_json, write_text
from pmam_plugin.host.stock_model import StockMel, StockModel, stock_detector
from pmam_plugin.kernels.switch import speedups
from pmam_plugin.models.macs import count_macs
from pmam_plugin.models.network import Trunk
from pmam_plugin.models.pmam import Pmam
from pmam_plugin.pipeline.store.leakage import DATA_USE
from pmam_plugin.prediction import Scorer
from pmam_plugin.report.scored_folders import PMAM_MODEL
from pmam_plugin.training.mean_teacher import choose_trainable
from pmam_plugin.training.optimiser import adamw
from pmam_plugin.training.schedules import consistency_weight, learning_rate_factor


def adopt_frame_rate(stock: Tree, trunk: Trunk) -> None:
    """The recipe encodes labels on its own frame grid, and gives median lengths in frames."""
    grid = trunk.grid
    stock_frame = stock["feats"]["hop_length"] * stock["data"]["net_subsample"] / stock["data"]["fs"]
    lengths = (grid.frames_in(frames * stock_frame) for frames in stock["net"]["median_filter"])
    stock["net"]["median_filter"] = [frames // 2 * 2 + 1 for frames in lengths]
    stock["data"] |= {"fs": grid.sample_rate, "net_subsample": 1}
    stock["feats"]["hop_length"] = grid.hop
    stock["scaler"]["statistic"] = "instance"  # PMAM has its own scaling, so a pass over the data would be wasted


def swap_in_pmam(recipe: Tree, model: Pmam, config: Config, has_our_schedule: bool, data_use: Tree | None) -> None:
    """Make the recipe train `model` in place of its CRNN. The last three arguments are `pmam_trainer`'s."""
    if model.trunk.embedding_source != "files":
        recipe["get_embeddings_name"] = lambda *_: None
    macs = f"{count_macs(model) / 1e9:.3f}G"
    recipe["calculate_macs"] = lambda *_: (macs, None)
    recipe["CRNN"] = lambda **_: StockModel(model.train(), config.decode, config.runtime.precision)
    recipe["SEDTask4"] = pmam_trainer(recipe["SEDTask4"], config, has_our_schedule, data_use)


def pmam_trainer(stock_class: Any, config: Config, has_our_schedule: bool, data_use: Tree | None = None) -> Any:
    """A subclass of the recipe's `SEDTask4`.

    Args:
        stock_class: That class.
        config: Gives the learning rates.
        has_our_schedule: Whether they and the consistency weight follow `config`'s phases, or else the recipe's ramp.
        data_use: The record of the audio that the model is trained on, if that is known.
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
            with speedups(config.runtime.speedups):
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
            folder = Path(self.exp_dir) / PMAM_MODEL
            with replacing(folder) as draft:
                scorer = Scorer(self.sed_teacher.model, self.sed_teacher.decoding)
                stock_detector(scorer, self.hparams["net"]["median_filter"]).save(draft)
                write_text(draft / CONFIG, yaml.safe_dump(config.model_dump(mode="json")))
                if data_use:
                    write_json(draft / DATA_USE, data_use)
            print(f"The teacher is saved as a pmam_plugin model in {folder}")

    return PmamTask
