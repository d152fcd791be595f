import subprocess
import sys
from types import SimpleNamespace

import pandas as pd
import torch
from conftest import quick_config

from pmam_plugin.pipeline.store.energy import collect_emissions, tracking_energy

KILLED = """
import os, sys, time
from pathlib import Path
from types import SimpleNamespace as Fake
from pmam_plugin.pipeline.store import energy

energy.MEASURING_INTERVAL = 0.1
cluster = Fake(settings=Fake(energy_country="FRA"), hardware={"devices": 1}, rank=0, device=Fake(type="cpu"))
with energy.tracking_energy(cluster, "pretrain-1", Path(sys.argv[1])):
    while not list(Path(sys.argv[1]).glob("*.csv")):
        time.sleep(0.05)
    os._exit(9)
"""


def test_a_killed_attempt_counts_and_the_report_does_not(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path], timeout=300).returncode == 9
    settings = quick_config("runtime.energy_country=FRA").runtime
    cluster = SimpleNamespace(settings=settings, hardware={"devices": 1}, rank=0, device=torch.device("cpu"))
    for stage in ("pretrain-1", "report"):
        with tracking_energy(cluster, stage, tmp_path):
            pass
    collect_emissions({"pretrain-1": tmp_path}, tmp_path / "all")
    training = pd.read_csv(tmp_path / "all/emissions_training.csv")
    assert list(training["project_name"]) == ["pretrain-1"] * 2
    assert training["energy_consumed"].max() > 0
