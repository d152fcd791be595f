"""A whole run, in the order of the method."""

from pathlib import Path

from lightning.pytorch.loggers import Logger

from pmam_plugin.config import Config
from pmam_plugin.files import MODEL
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.setup import labelled_splits, open_run
from pmam_plugin.pipeline.stages.embeddings import embed_once
from pmam_plugin.pipeline.stages.finetune import finetune
from pmam_plugin.pipeline.stages.pretrain import pretrain
from pmam_plugin.pipeline.stages.report import REPORT, report
from pmam_plugin.pipeline.stages.score import Trained, score_models
from pmam_plugin.pipeline.store.publish import Outcome, publish
from pmam_plugin.pipeline.store.stage import Facts, Stage


def run(
    config: Config, data_file: str | Path, out: str | Path, *, pretrain_only: bool = False, logger: Logger | None = None
) -> Facts:
    """Pretrain, fine-tune, tune the post-processing and score. The same call again continues where it stopped.

    Args:
        config: The settings, from `load_config`.
        data_file: A YAML file with the baseline's `data:` block.
        out: The run's folder.
        pretrain_only: Stop once `out/trunk` is there.
        logger: Any of Lightning's loggers. It gets every stage's figures, as `out/logs` does.

    Returns:
        What `out/results.json` holds.

    Example:
        >>> results = run(load_config("small"), "data.yaml", "run")
        >>> results["test"]["sebb"]["psds1"]
    """
    with open_run(config, Path(data_file), Path(out), logger) as (context, setup):
        finetunes = bool(labelled_splits(context.corpus)) and not pretrain_only
        if finetunes or not setup.pretrained:
            context = embed_once(context, setup.initial)

        pretrained = setup.pretrained or pretrain(context, setup.initial)
        setup.reuse.remember(pretrained)

        outcome = Outcome()
        if finetunes:
            models = [finetune(context, pretrained.trunk)]
            if setup.partner:
                models.append(_train_partner(*setup.partner))
            outcome = score_models(context, models, setup.bands)
        outcome |= setup.records(context, pretrained, finetunes=finetunes)

        if config.report:
            page = report(context, pretrained.rounds, outcome.outputs.get(MODEL), outcome.results)
            outcome |= Outcome({REPORT: page.folder / REPORT}, page.facts)
        return publish(context, outcome)


def _train_partner(context: RunContext, initial: Stage) -> Trained:
    context = embed_once(context, initial)
    return finetune(context, pretrain(context, initial).trunk)
