"""The same short run in bf16 and in fp32, beside fp32 with another seed: is the difference within the noise?"""

import argparse
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pmam_plugin import pipeline
from pmam_plugin.config import load_config

VARIANTS = {
    "fp32": ["runtime.precision=fp32"],
    "bf16": ["runtime.precision=bf16"],
    "fp32-other-seed": ["runtime.precision=fp32", "seed=1"],
}


def loss_curve(run: Path, stage: str) -> np.ndarray:
    (logs,) = run.glob(f"logs/{stage}-*")
    return np.array([event.value for event in EventAccumulator(str(logs)).Reload().Scalars("train/loss")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="demo")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    arguments = parser.parse_args()
    for name, settings in VARIANTS.items():
        config = load_config(arguments.config, [*arguments.overrides, *settings, "report=false"])
        results = pipeline.run(config, arguments.data, arguments.out / name)
        gaps = {
            stage: np.abs(
                loss_curve(arguments.out / name, stage) / loss_curve(arguments.out / "fp32", stage) - 1
            ).mean()
            for stage in ("pretrain-1", "finetune-full")
        }
        curves = ", ".join(f"{stage} {gap:.1%}" for stage, gap in gaps.items())
        print(f"{name}: validation PSDS1 {results['validation']['median']['psds1']:.3f}; loss off fp32's by {curves}")


if __name__ == "__main__":
    main()
