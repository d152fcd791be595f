"""Do the speed-ups change what is learned? They are set beside plain fp32 seed by seed, so that the noise shows."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from timing import PLAIN_FP32

from pmam_plugin import pipeline
from pmam_plugin.config import load_config
from pmam_plugin.demo import make_corpus

FAST = "runtime={precision: bf16, compile: true}"


def loss_curve(run: Path, stage: str) -> list[float]:
    """The mean loss in each third of a stage."""
    events = EventAccumulator(str(run / "logs" / stage), {"scalars": 0}).Reload().Scalars("train/loss")
    return [part.mean() for part in np.array_split(np.array([event.value for event in events]), 3)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--config", default="demo")
    parser.add_argument("--data", type=Path, help="by default the demo's corpus")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    arguments = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        data, run = arguments.data or make_corpus(Path(folder, "corpus")), Path(folder, "run")
        for seed in arguments.seeds:
            for name, runtime in {"fp32": PLAIN_FP32, "fast": FAST}.items():
                settings = [*arguments.overrides, f"seed={seed}", runtime, "report=false"]
                results = pipeline.run(load_config(arguments.config, settings), data, run)
                print(f"seed {seed}, {name}: validation PSDS1 {results['validation']['median']['psds1']:.3f}")
                for stage in results["stages"]:
                    if stage.startswith(("pretrain-", "finetune-full")):
                        curve = " ".join(f"{loss:.4f}" for loss in loss_curve(run, stage))
                        print(f"  {stage.rpartition('-')[0]} loss: {curve}", flush=True)


if __name__ == "__main__":
    main()
