"""The `baseline` preset beside the stock recipe: a training step, and the test stage on the same weights.

CHECKOUT is a patched DESED_task, and CONF a stock config whose audio and embeddings are there.
"""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import numpy as np
from steps import StepClock
from timing import fastest, now

from pmam_plugin import pipeline
from pmam_plugin.config import load_config
from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.host.checkpoint import load_stock_checkpoint
from pmam_plugin.host.patching import RECIPE
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.store.stage import RunFolder
from pmam_plugin.training.cluster.processes import Cluster
from pmam_plugin.training.loop import fit
from pmam_plugin.training.mean_teacher import MeanTeacher

STEPS = 4


def stock(conf: Path, out: Path) -> tuple[float, float, Path]:
    """Seconds for a clip in training and for the test stage, and the checkpoint that was tested."""
    import train_pretrained as recipe  # first, as it adapts the libraries

    lightning, starts, ends = recipe.pl, [], []

    class Clock(lightning.Callback):
        def on_train_batch_start(self, *_: object) -> None:
            starts.append(now())

        def on_train_batch_end(self, trainer: object, *_: object) -> None:
            ends.append(now())
            trainer.should_stop = len(ends) >= STEPS

        def on_test_start(self, *_: object) -> None:
            starts.append(now())

    config, *_ = recipe.prepare_run(["--conf_file", str(conf), "--gpus", "0"])
    config["training"] |= {"num_workers": 0, "validation_interval": STEPS}
    saver = lightning.callbacks.ModelCheckpoint(out / "stock", save_on_train_epoch_end=True)
    recipe.single_run(config, str(out / "stock"), "0", callbacks=[Clock(), saver])
    step = min(np.subtract(ends, starts[: len(ends)])) / sum(config["training"]["batch_size"])  # without its loading
    return step, now() - starts[-1], Path(saver.best_model_path)


def ours(conf: Path, checkpoint: Path, out: Path) -> tuple[float, float]:
    config = load_config("baseline", ["runtime.gpus=0", f"finetune.full={{epochs: 1, steps_per_epoch: {STEPS}}}"])
    cluster, trunk, clock = Cluster(config.runtime), build_trunk(config.model), StepClock(1)
    data = RunContext.open(config, RunFolder(out, cluster, config.seed), load_corpus(conf), trunk)
    clips = data.clips()
    pools = [(clips.positions[split], size) for split, size in config.finetune.batch]
    fit(
        MeanTeacher(add_heads(trunk, data.corpus.classes), config.finetune, "full", clips, BatchPlan(pools, 0)),
        cluster,
        callbacks=[clock],
    )

    def test_both() -> None:
        for model in ("teacher", "student"):
            detector = load_stock_checkpoint(checkpoint, model)
            del detector.postprocessing["sebb"]  # the stock stage has only the median filter
            detector.save(out / model)
            pipeline.score_saved(out / model, config, conf, out / f"{model}-test")

    return min(clock.seconds) / sum(size for _, size in pools), fastest(test_both, 1, warm=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("conf", type=Path)
    arguments = parser.parse_args()
    checkout, conf = arguments.checkout.resolve(), arguments.conf.resolve()
    sys.path[:0] = [str(checkout), str(checkout / RECIPE)]
    with (
        tempfile.TemporaryDirectory() as out,
        contextlib.chdir(checkout / RECIPE),
        contextlib.redirect_stdout(sys.stderr),
    ):
        *theirs, checkpoint = stock(conf, Path(out))
        figures = zip(
            ("training step, a clip", "test stage, two models"), theirs, ours(conf, checkpoint, Path(out)), strict=True
        )
    for name, stock_seconds, seconds in figures:
        print(f"{name}: stock {stock_seconds:.3f} s, ours {seconds:.3f} s, {stock_seconds / seconds:.1f} times as fast")


if __name__ == "__main__":
    main()
