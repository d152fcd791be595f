"""The CodeCarbon files that a challenge submission needs."""

import importlib.util
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from pmam_plugin.errors import InputError

EMISSIONS = "emissions.csv"


@contextmanager
def tracking_energy(country: str | None, stage: str, folder: Path) -> Iterator[None]:
    """Each attempt at a stage adds a row to the stage's own file."""
    if country is None:
        yield
        return
    if not importlib.util.find_spec("codecarbon"):
        raise InputError("runtime.energy_country needs CodeCarbon. Install this package with its [energy] extra.")
    from codecarbon import OfflineEmissionsTracker

    logging.getLogger("codecarbon").setLevel(logging.ERROR)  # it speaks before it reads its own log_level
    with OfflineEmissionsTracker(
        project_name=stage, output_dir=str(folder), output_file=EMISSIONS, country_iso_code=country, log_level="error"
    ):
        yield


def collect_emissions(stages: Sequence[tuple[str, Path]], out: Path) -> None:
    """One file for all of training, and one each for testing and for the evaluation set."""
    rows: dict[str, list[pd.DataFrame]] = {}
    for name, folder in stages:
        if (folder / EMISSIONS).exists():
            rows.setdefault(name if name in ("test", "eval") else "training", []).append(
                pd.read_csv(folder / EMISSIONS)
            )
    out.mkdir()
    for kind, tables in rows.items():
        pd.concat(tables).to_csv(out / f"emissions_{kind}.csv", index=False)
