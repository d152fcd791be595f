"""The paper's Tables I and II, and our best system, beside the published values. docs/results.md has the figures."""

import argparse
import logging
import shutil
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from pmam_plugin import pipeline
from pmam_plugin.config import load_config
from pmam_plugin.corpus.reading import load_corpus
from pmam_plugin.files import RESULTS, replacing

METHODS = ("median", "sebb")


class System(NamedTuple):
    preset: str
    overrides: tuple[str, ...] = ()
    published: tuple[float | None, float | None] = (None, None)  # Cai et al.'s PSDS1 on DESED, by method


def paper_tables(pmam: str, mat_sed: str) -> dict[str, System]:
    return {
        "no_pretraining": System(pmam, ("pretrain.iterations=0",), (0.563, 0.585)),
        "one_round": System(pmam, ("pretrain.iterations=1",), (0.594, 0.622)),
        "two_rounds": System(pmam, (), (0.597, 0.625)),
        "no_mask": System(pmam, ("pretrain.mask.ratio=0",), (0.575, None)),
        "k_means": System(pmam, ("pretrain.prototypes.name=kmeans",), (0.589, None)),
        "info_nce": System(pmam, ("pretrain.objective=info_nce",), (0.592, None)),
        "mat_sed": System(mat_sed, (), (0.587, 0.602)),
    }


# The time that pretraining would have taken goes to fine-tuning.
EQUAL_TIME = ("pretrain.iterations=0", "finetune.full={epochs: 25, decay_epochs: 24}")
LAPTOP = paper_tables("pmam_small", "mat_sed_small") | {
    "small": System("small"),
    "small_no_pretraining": System("small", EQUAL_TIME),
}
FULL_SIZE = paper_tables("pmam", "mat_sed") | {"pmam_plus": System("pmam_plus")}


def train(name: str, system: System, seed: int, data: Path, out: Path, overrides: list[str]) -> dict[str, Any]:
    """A seed's systems share one run, and with it their common stages. `pmam compare` reads the copies."""
    config = load_config(system.preset, [f"seed={seed}", "report=false", *system.overrides, *overrides])
    run = out / "runs" / f"seed-{seed}"
    results = pipeline.run(config, data, run)
    with replacing(out / "systems" / name / run.name) as copy:
        for folder in ("scores", "reference"):
            shutil.copytree(run / folder, copy / folder)
        shutil.copy(run / RESULTS, copy)
    return results


def mean_and_spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.3f}" + (f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else "")


def table(systems: dict[str, System], results: dict[str, list[dict[str, Any]]], metric: str) -> str:
    rows = [["System", "Median filter", "cSEBB", "Published, median", "Published, cSEBB", "Minutes"], ["---"] * 6]
    for name, runs in results.items():
        scores = (mean_and_spread([run["test"][method][metric] for run in runs]) for method in METHODS)
        published = (f"{value:.3f}" if value else "" for value in systems[name].published)
        minutes = statistics.mean(sum(run["timings"].values()) for run in runs) / 60
        rows.append([name, *scores, *published, f"{minutes:.1f}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a data file with a test split")
    parser.add_argument("out", type=Path, help="a folder; the same command again continues in it")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="settings for every system")
    parser.add_argument("--desed", action="store_true", help="the PaSST presets, scored without eventless clips")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--only", nargs="+", metavar="SYSTEM", help="rows of the table")
    arguments = parser.parse_intermixed_args()
    systems = FULL_SIZE if arguments.desed else LAPTOP
    if unknown := set(arguments.only or ()) - systems.keys():
        parser.error(f"no system is called {', '.join(unknown)}; choose from {', '.join(systems)}")
    if not load_corpus(arguments.data).splits.get("test"):
        parser.error(f"{arguments.data} has no test split")

    logging.basicConfig(format="%(message)s")
    logging.getLogger("pmam_plugin").setLevel(logging.INFO)
    results = {
        name: [
            train(name, systems[name], s, arguments.data, arguments.out, arguments.overrides) for s in arguments.seeds
        ]
        for name in arguments.only or systems
    }
    print(table(systems, results, "psds1_dcase" if arguments.desed else "psds1"))


if __name__ == "__main__":
    main()
