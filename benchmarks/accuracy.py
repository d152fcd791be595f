"""`small` and the paper's Tables I and II, on any corpora with a test split. docs/results.md has the figures."""

import argparse
import logging
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from fewer_labels import with_fewer_labels

from pmam_plugin import pipeline
from pmam_plugin.config import load_config
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.files import RESULTS, replacing
from pmam_plugin.kernels.allocator import reuse_freed_memory

Results = dict[str, Any]
METHODS = ("median", "sebb")


class System(NamedTuple):
    """One row of a table."""

    preset: str
    overrides: tuple[str, ...] = ()
    published: tuple[float | None, float | None] = (None, None)  # Cai et al.'s PSDS1 on DESED, by method
    label_share: float = 1


def paper_tables(pmam: str, mat_sed: str) -> dict[str, System]:
    """The paper's ablations of those two presets."""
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
EQUAL_TIME = ("pretrain.iterations=0", "finetune.full.steps_per_epoch=270")
SMALL = {
    "small": System("small"),
    "small_no_pretraining": System("small", EQUAL_TIME),
    "small_quarter": System("small", label_share=0.25),
    "small_quarter_no_pretraining": System("small", EQUAL_TIME, label_share=0.25),
}
# Their weights are not for commercial use, so they run only when they are named.
BIRDS = {name: System(name) for name in ("birds", "birds_quick")}
LAPTOP = SMALL | paper_tables("pmam_small", "mat_sed_small")
FULL_SIZE = paper_tables("pmam", "mat_sed") | {"pmam_plus": System("pmam_plus")}


def train(name: str, system: System, seed: int, data: Path, out: Path, overrides: list[str]) -> Results:
    """A seed's systems share one run, and with it their common stages. `pmam compare` reads the copies."""
    config = load_config(system.preset, [f"seed={seed}", "report=false", *system.overrides, *overrides])
    run = out / "runs" / f"seed-{seed}"
    if system.label_share < 1:
        run = run.with_name(f"{run.name}-share-{system.label_share}")
        data = with_fewer_labels(data, system.label_share, seed, out / "corpora" / run.name)
    results = pipeline.run(config, data, run)
    with replacing(out / "systems" / name / f"seed-{seed}") as copy:
        for folder in ("scores", "reference"):
            shutil.copytree(run / folder, copy / folder)
        shutil.copy(run / RESULTS, copy)
    return results


def mean_and_spread(values: list[float]) -> str:
    """With the standard deviation, if there are several."""
    spread = f" ± {np.std(values, ddof=1):.3f}" if len(values) > 1 else ""
    return f"{np.mean(values):.3f}{spread}"


def row(system: System, runs: list[Results], psds1: str) -> list[str]:
    """The default post-processor's scores, then each method's beside the published ones."""
    defaults = [run["test"][run["default_method"]] for run in runs]
    metrics = ("event_map", "file_map", psds1)
    by_default = [mean_and_spread([scores.get(metric, np.nan) for scores in defaults]) for metric in metrics]
    by_method = [mean_and_spread([run["test"][method][psds1] for run in runs]) for method in METHODS]
    published = [f"{value:.3f}" if value else "" for value in system.published]
    minutes = np.mean([sum(run["timings"].values()) for run in runs]) / 60
    return [*by_default, *by_method, *published, f"{minutes:.1f}"]


def parse_arguments() -> argparse.Namespace:
    """The command line, with `corpora`, `out` and `overrides` taken from its positional arguments."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "given",
        nargs="+",
        metavar="DATA.yaml... OUT [KEY=VALUE]",
        help="data files, each in a folder named after its corpus; a folder to continue in; settings for every system",
    )
    parser.add_argument("--desed", action="store_true", help="the PaSST presets, scored without eventless clips")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--only", nargs="+", metavar="SYSTEM", help="rows of the table")
    arguments = parser.parse_intermixed_args()
    arguments.systems = FULL_SIZE if arguments.desed else LAPTOP | (BIRDS if arguments.only else {})
    arguments.overrides = [word for word in arguments.given if "=" in word]
    *data_files, arguments.out = (Path(word) for word in arguments.given if "=" not in word)
    arguments.corpora = {data.resolve().parent.name: data for data in data_files}
    if not data_files or len(arguments.corpora) < len(data_files):
        parser.error("give one or more data files, in folders of different names, and then the output folder")
    if unknown := set(arguments.only or ()) - arguments.systems.keys():
        parser.error(f"no system is called {', '.join(unknown)}; choose from {', '.join(arguments.systems)}")
    if untested := [str(data) for data in data_files if "test" not in load_corpus(data).splits]:
        parser.error(f"there is no test split in {', '.join(untested)}")
    return arguments


def main() -> None:
    """Train whatever is not done yet, and print a Markdown table."""
    arguments = parse_arguments()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pmam_plugin").setLevel(logging.INFO)
    reuse_freed_memory()  # as the `pmam` command does
    titles = ["Event mAP", "File mAP", "PSDS1", "Median filter", "cSEBB"]
    titles += ["Published, median", "Published, cSEBB", "Minutes"]
    rows = [["Corpus", "System", *titles], ["---"] * (len(titles) + 2)]
    for corpus, data in arguments.corpora.items():
        for name in arguments.only or arguments.systems:
            system = arguments.systems[name]
            out = arguments.out / corpus
            runs = [train(name, system, seed, data, out, arguments.overrides) for seed in arguments.seeds]
            rows.append([corpus, name, *row(system, runs, "psds1_dcase" if arguments.desed else "psds1")])
    print("\n".join(f"| {' | '.join(cells)} |" for cells in rows))


if __name__ == "__main__":
    main()
