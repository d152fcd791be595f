"""The stock trainer's CodeCarbon file for training, with rows for the pretraining and for every attempt."""

import logging
import sys
from pathlib import Path
from typing import Any

import pandas as pd

from pmam_plugin.config.common import Tree
from pmam_plugin.files import read_text, write_text
from pmam_plugin.host.saved_run import RECORD
from pmam_plugin.pipeline.store.energy import ENERGY

log = logging.getLogger(__name__)

STOCK_COUNTRY = "FRA"
TRAINING_ENERGY = "emissions_baseline_training.csv"


def pretraining_energy(run: Path) -> str:
    """As CSV, the rows of one of our runs up to the end of its pretraining. Empty if they were not measured."""
    path = run / ENERGY / "emissions_training.csv"
    if path.exists():
        rows = pd.read_csv(path)
        pretraining = rows.index[rows["project_name"].str.startswith("pretrain")]
        if len(pretraining):
            return _as_csv(rows.loc[: pretraining[-1]])
    log.warning("%s: its pretraining ran without runtime.energy_country, so its energy is not counted.", run)
    return ""


def count_all_energy(recipe: Tree, folder: Path, earlier: str, country: str) -> None:
    """Make the recipe add to what was measured in `folder`, or else to the rows `earlier`. Checkpoints carry both."""
    from codecarbon import OfflineEmissionsTracker
    from codecarbon.output import BaseOutput

    stock_class: Any = recipe["SEDTask4"]
    path = folder / ENERGY / TRAINING_ENERGY
    if earlier and not path.exists():
        write_text(path, earlier)
    earlier_rows = [pd.read_csv(path)] if path.exists() else []

    class AllAttempts(BaseOutput):
        """The recipe's own file is written only when training ends, which a requeued attempt never sees."""

        def out(self, total: Any, delta: Any) -> None:
            write_text(path, _as_csv(pd.concat([*earlier_rows, pd.DataFrame([total.values])])))

        live_out = out

    def tracker(name: str, **options: Any) -> Any:
        if options["output_file"] == TRAINING_ENERGY:
            options |= {"output_methods": [], "output_handlers": [AllAttempts()], "api_call_interval": 1}
        return OfflineEmissionsTracker(name, **options | {"country_iso_code": country})

    class CountingTask(stock_class):
        _is_measuring = False

        def on_train_start(self) -> None:
            super().on_train_start()
            self._is_measuring = True

        def on_save_checkpoint(self, checkpoint: Tree) -> None:
            super().on_save_checkpoint(checkpoint)
            if self._is_measuring:
                self._is_measuring = False  # SLURM's signal saves a checkpoint too, and can come in the middle
                self.tracker_train.flush()
                self._is_measuring = True
            checkpoint.setdefault(RECORD, {})["energy"] = read_text(path) if path.exists() else ""

        def on_train_end(self) -> None:
            self._is_measuring = False
            self.tracker_train.stop()
            self.logger.log_metrics({"/train/tot_energy_kWh": pd.read_csv(path)["energy_consumed"].sum()})

    vars(sys.modules["local.sed_trainer_pretrained"])["OfflineEmissionsTracker"] = tracker
    recipe["SEDTask4"] = CountingTask


def _as_csv(rows: pd.DataFrame) -> str:
    return rows.to_csv(index=False, lineterminator="\n")
