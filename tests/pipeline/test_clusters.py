"""SLURM's environment, signals, and the failure of one process."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from conftest import QUICK, quick_config
from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment

from pmam_plugin import pipeline
from pmam_plugin.errors import InputError
from pmam_plugin.pipeline.store.energy import collect_emissions, tracking_energy
from pmam_plugin.training.cluster import processes
from pmam_plugin.training.cluster.slurm import slurm_environment
from pmam_plugin.training.phase import Phase


def in_job(monkeypatch, tasks, **more):
    task = {"SLURM_JOB_ID": 77, "SLURM_NTASKS": tasks, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0}
    for name, value in (task | more).items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize(
    ("tasks", "more", "devices", "expected"),
    [
        (1, {}, 2, LightningEnvironment),
        (8, {"ENVIRONMENT": "BATCH"}, 1, LightningEnvironment),
        (2, {"ENVIRONMENT": "BATCH", "SLURM_STEP_ID": 0}, 2, SLURMEnvironment),
    ],
)
def test_we_start_the_processes_unless_srun_has(monkeypatch, tasks, more, devices, expected):
    in_job(monkeypatch, tasks, **more)
    assert isinstance(slurm_environment(devices, 1), expected)


def test_more_tasks_than_devices_is_one_clear_error(monkeypatch, data_file, tmp_path):
    in_job(monkeypatch, 8, SLURM_STEP_ID=0)
    with pytest.raises(InputError, match=r"SLURM started 8 task.*--ntasks-per-node=1"):
        pipeline.run(quick_config(), data_file, tmp_path)


def test_sigusr1_requeues_the_job_and_no_stage_loads_a_stray_checkpoint(monkeypatch, data_file, tmp_path):
    in_job(monkeypatch, 1)
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho "$@" >> asked.txt\n')
    scontrol.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    torch.save({}, "hpc_ckpt_1.ckpt")
    step, steps = Phase.training_step, []

    def signalled_step(phase, batch):
        steps.append(phase.global_step)
        if len(steps) == 3:
            signal.raise_signal(signal.SIGUSR1)
        return step(phase, batch)

    monkeypatch.setattr(Phase, "training_step", signalled_step)
    pipeline.run(quick_config(), data_file, "run", pretrain_only=True)
    assert steps == [0, 1, 2, 3] * 2
    assert Path("asked.txt").read_text() == "requeue 77\n"
    assert list(Path().rglob("hpc_ckpt*")) == [Path("hpc_ckpt_1.ckpt")]


@pytest.mark.parametrize("fault", ["disk", "sigterm"])
def test_one_process_that_fails_ends_the_other_within_seconds(data_file, tmp_path, monkeypatch, fault):
    in_job(monkeypatch, 1)  # one task with two devices
    command = [sys.executable, Path(__file__).with_name("failing_run.py"), "run", "--config", "demo", *QUICK]
    command += ["--data", data_file, "--out", tmp_path / "run", "pretrain.target=frames", "runtime.cpu_processes=2"]
    environment = os.environ | {"FAULT": fault, "NOTES": str(tmp_path), "OMP_NUM_THREADS": "1"}
    # Both processes hold the pipes, so this returns only once both have ended.
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert time.time() - (tmp_path / "reached-1").stat().st_mtime < 30
    assert done.returncode != 0
    assert "Traceback" not in done.stderr
    assert fault == "sigterm" or "No space left on device" in done.stderr


def test_each_node_measures_its_own_gpus_and_all_are_collected(monkeypatch, tmp_path):
    trackers = []

    class Tracker(SimpleNamespace):
        def __enter__(self):
            trackers.append(self)

        def __exit__(self, *_):
            self.output_handlers[0].out(SimpleNamespace(run_id="attempt", values={"energy_consumed": 1}), None)

    monkeypatch.setattr("codecarbon.OfflineEmissionsTracker", Tracker)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=f"card{index}"))
    node = {"settings": quick_config("runtime.energy_country=FRA").runtime, "hardware": {"devices": 2}}
    for rank in range(4):
        with tracking_energy(SimpleNamespace(**node, rank=rank, device=torch.device("cuda")), "pretrain-1", tmp_path):
            pass
    assert [tracker.gpu_ids for tracker in trackers] == [["GPU-card0", "GPU-card1"]] * 2
    collect_emissions({"pretrain-1": tmp_path}, tmp_path / "all")
    assert (tmp_path / "all/emissions_training.csv").read_text().split() == ["energy_consumed", "1", "1"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere at most four workers load")
@pytest.mark.parametrize(("cores", "task_cores", "workers"), [(4, None, 1), (16, None, 7), (128, None, 12), (6, 6, 5)])
def test_a_process_tries_only_its_own_gpu_and_takes_its_share_of_the_cores(monkeypatch, cores, task_cores, workers):
    second, tried = SimpleNamespace(launch=lambda: None, global_rank=0, device=torch.device("cuda:1")), []
    monkeypatch.setattr(processes, "Fabric", lambda **_: second)
    monkeypatch.setattr(processes, "choose_device", lambda device: tried.append(device) or device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: tried.append(device) or (7, 5))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    if task_cores:
        in_job(monkeypatch, 2, SLURM_CPUS_PER_TASK=task_cores)
    cluster = processes.Cluster(quick_config("runtime={gpus: 2, precision: auto}").runtime)
    assert set(tried) == {second.device}
    assert (cluster.workers, cluster.precision) == (workers, "fp16")
