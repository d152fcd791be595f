"""What every results.json says about how it came about."""

import importlib.metadata
import platform

from pmam_plugin.pipeline.run_context import RunContext
from pmam_plugin.pipeline.stages import Facts
from pmam_plugin.version import __version__

LIBRARIES = ("torch", "lightning", "numpy", "sed_scores_eval")


def provenance(run: RunContext) -> Facts:
    """The classes, coverage, stages, hardware and versions."""
    stages = run.folder.finished
    return {
        "classes": list(run.corpus.classes),
        "coverage": {
            name: {"used": len(split.recordings), "listed": split.listed, "missing": list(split.missing)}
            for name, split in run.corpus.splits.items()
        },
        "prototypes": [stage.facts for stage in stages if stage.name.startswith("prototypes")],
        "timings": {stage.name: round(stage.seconds, 1) for stage in stages},
        "stages": [stage.id for stage in stages],
        "hardware": {**run.cluster.hardware, "precision": run.cluster.precision},
        "versions": {
            "pmam_plugin": __version__,
            "python": platform.python_version(),
            **{name: importlib.metadata.version(name) for name in LIBRARIES},
        },
    }
