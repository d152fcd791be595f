"""Several systems, each over several seeds."""

import logging
from collections.abc import Sequence
from pathlib import Path

from pmam_plugin.config import load_config
from pmam_plugin.corpus.data_file import DataFile
from pmam_plugin.errors import InputError
from pmam_plugin.pipeline.run import run
from pmam_plugin.pipeline.setup import open_run

log = logging.getLogger(__name__)


def sweep(
    configs: Sequence[str | Path],
    data_file: str | Path,
    out: str | Path,
    seeds: Sequence[int] = (1, 2, 3),
    overrides: Sequence[str] = (),
    *,
    fast_dev_run: bool = False,
) -> list[Path]:
    """Train each preset or file with each seed, and return the runs' folders. The same call again continues.

    Every system is checked against the data, and its weights are loaded, before the first is trained.

    Args:
        configs: Presets or YAML files.
        data_file: A YAML file with the baseline's `data:` block, which names a test split.
        out: Gets a run in `NAME/seed-N` for each.
        seeds: Every system is trained with the first before any with the second.
        overrides: `KEY=VALUE` lines for all of them.
        fast_dev_run: Every stage, on a few clips.
    """
    if len({Path(source).stem for source in configs}) < len(configs):
        raise InputError("Two of the presets or files have the same name, and would share a folder.")
    if DataFile(Path(data_file)).source("test") is None:
        raise InputError(f"{data_file}: names no test split, so there would be nothing to compare.")
    runs = {
        Path(out, Path(source).stem, f"seed-{seed}"): load_config(
            source, [*overrides, f"seed={seed}"], fast_dev_run=fast_dev_run
        )
        for seed in seeds
        for source in configs
    }
    for folder, config in list(runs.items())[: len(configs)]:
        log.info("\\nChecking %s", folder.parent.name)
        with open_run(config, Path(data_file), folder):
            pass
    for number, (folder, config) in enumerate(runs.items(), 1):
        log.info("\nRun %d of %d: %s", number, len(runs), folder)
        run(config, data_file, folder)
    return list(runs)
