import pandas as pd
import pytest
import torch
from conftest import GRID, random_batch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from pmam_plugin.config.runtime import RuntimeSettings
from pmam_plugin.config.settings import PhaseSettings, PretrainSettings
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.errors import InputError, TrainingError
from pmam_plugin.training.cluster.processes import Cluster
from pmam_plugin.training.loop import fit
from pmam_plugin.training.optimiser import ParameterGroup
from pmam_plugin.training.phase import Phase


class SameBatch:
    def __getitem__(self, _):
        return random_batch(GRID)


class Regression(Phase):
    def __init__(self):
        super().__init__(PhaseSettings(epochs=2, steps_per_epoch=2), SameBatch(), BatchPlan([(range(6), 6)], seed=0))
        self.line = nn.Linear(3, 1)

    def parameter_groups(self):
        return [ParameterGroup([self.line], 0.1)]

    def draw_step(self, batch):
        return (batch,)

    def losses(self, step):
        return {"loss": self.line(step[0].weak).square().sum()}


def logged(logger):
    return pd.read_csv(f"{logger.log_dir}/metrics.csv")


def test_a_phase_trains_without_a_cluster_and_logs_to_any_logger_besides_tensorboard(tmp_path):
    phase, logger = Regression(), CSVLogger(tmp_path / "csv")
    before = phase.line.weight.clone()
    fit(phase, logger=logger, logs=tmp_path / "tensorboard")
    assert not torch.equal(phase.line.weight, before)
    assert logged(logger)["step"].tolist() == [2, 4]
    assert logged(logger)["train/loss"].notna().all()
    assert list((tmp_path / "tensorboard").glob("events.*"))


def test_a_clusters_logger_gets_each_phase_under_its_label(tmp_path):
    cluster = Cluster(RuntimeSettings(gpus=0), CSVLogger(tmp_path))
    for label in ("first", "second"):
        fit(Regression(), cluster, label=label)
    table = logged(cluster.logger)
    assert table["first/train/loss"].count() == table["second/train/loss"].count() == 2


@pytest.mark.parametrize(("parts", "advice"), [(1, "runtime.accumulate=2"), (4, "accumulate=6"), (6, "smaller model")])
def test_running_out_of_memory_names_the_setting_that_helps(monkeypatch, parts, advice):
    monkeypatch.setattr(Regression, "losses", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    cluster = Cluster(RuntimeSettings(gpus=0, accumulate=parts))
    with pytest.raises(TrainingError, match=f"out of memory.*{advice}"), cluster.working():
        fit(Regression(), cluster)
    with pytest.raises(TrainingError, match=r"runtime\.inference_batch"), cluster.working():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    ("settings", "wanted", "compiles"),
    [(PretrainSettings, None, True), (PhaseSettings, None, False), (PhaseSettings, True, True)],
)
def test_of_the_long_phases_only_pretraining_is_compiled_unasked(monkeypatch, settings, wanted, compiles):
    monkeypatch.setattr("pmam_plugin.training.phase.runs_triton", lambda _: True)
    phase = Phase(settings(epochs=30, steps_per_epoch=200), SameBatch(), BatchPlan([], seed=0))
    phase.runtime = RuntimeSettings(compile=wanted)
    phase.on_train_start()
    assert phase.compiles == compiles


def test_a_plan_for_one_process_is_refused_on_several():
    cluster = Cluster(RuntimeSettings(gpus=0))
    cluster.world = 2
    with pytest.raises(InputError, match=r"world=cluster\.world"):
        fit(Regression(), cluster)
