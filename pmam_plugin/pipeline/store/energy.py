"""The CodeCarbon files that a challenge submission needs."""

import importlib.util
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from pmam_plugin.errors import InputError
from pmam_plugin.files import write_text
from pmam_plugin.training.cluster.processes import Cluster

ENERGY = "codecarbon"
MEASURING_INTERVAL = 10  # seconds, of which a killed attempt loses one at most
UNCOUNTED = ("report",)  # stages that are neither training nor testing


@contextmanager
def tracking_energy(cluster: Cluster, stage: str, folder: Path) -> Iterator[None]:
    """The first process of each node measures that node. Each attempt at a stage gets a file, even if it is killed."""
    country = cluster.settings.energy_country
    node, place_on_node = divmod(cluster.rank, cluster.hardware["devices"])
    if country is None or place_on_node or stage in UNCOUNTED:
        yield
        return
    if not importlib.util.find_spec("codecarbon"):
        raise InputError("runtime.energy_country needs CodeCarbon. Install this package with its [energy] extra.")
    from codecarbon import OfflineEmissionsTracker
    from codecarbon.output import BaseOutput

    class RunningTotal(BaseOutput):
        """CodeCarbon's own file is written only at a clean end, which a requeued job never has."""

        def out(self, total: Any, delta: Any) -> None:
            write_text(folder / f"emissions-{node}-{total.run_id}.csv", _as_csv(pd.DataFrame([total.values])))

        live_out = out

    logging.getLogger("codecarbon").setLevel(logging.ERROR)  # it speaks before it reads its own log_level
    with OfflineEmissionsTracker(
        project_name=stage,
        output_methods=[],
        output_handlers=[RunningTotal()],
        api_call_interval=1,  # `live_out` at every measurement
        measure_power_secs=MEASURING_INTERVAL,
        country_iso_code=country,
        gpu_ids=_gpus_in_use(cluster),
        log_level="error",
    ):
        yield


def _gpus_in_use(cluster: Cluster) -> list[str]:
    """By UUID, as CodeCarbon numbers the GPUs of the whole node, and torch only the visible ones."""
    count = cluster.hardware["devices"] if cluster.device.type == "cuda" else 0
    return [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(count)]


def emissions_files(folder: Path) -> list[Path]:
    """A stage's files, one for each node and attempt."""
    return sorted(folder.glob("emissions*.csv"))


def collect_emissions(stages: Mapping[str, Path], out: Path) -> None:
    """One file for all of training, and one each for testing and for the evaluation set."""
    tables = defaultdict(list)
    for name, folder in stages.items():
        for file in emissions_files(folder):
            tables[name if name in ("test", "eval") else "training"].append(pd.read_csv(file))
    for kind, parts in tables.items():
        write_text(out / f"emissions_{kind}.csv", _as_csv(pd.concat(parts)))


def _as_csv(table: pd.DataFrame) -> str:
    return table.to_csv(index=False, lineterminator="\n")
