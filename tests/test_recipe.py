"""Our recipe's flags for a trained model: each setting is honoured or refused."""

import pytest
from conftest import QUICK

from pmam_plugin import pipeline, recipe


@pytest.fixture
def started(monkeypatch):
    """The configs with which the pipeline is started. It does nothing."""
    configs = []
    monkeypatch.setattr(pipeline, "run", lambda config, *_: configs.append(config) or {})
    monkeypatch.setattr(pipeline, "score_saved", lambda _, config, *__, **___: configs.append(config) or {})
    return configs


@pytest.mark.parametrize(
    ("use", "arguments", "message"),
    [
        ("test", ["decode.temperature=2"], "was trained with decode.temperature=0.5, not 2.0"),
        ("eval", ["postprocess.sebb.tune=true"], "was trained with postprocess.sebb.tune=False"),
        ("test", ["--pmam", "pmam"], "leave the preset out"),
        ("resume", ["--pmam", "pmam"], "leave the preset out"),
        ("resume", ["--log_dir", "elsewhere"], "continues in its own folder"),
        ("resume", ["--fast_dev_run"], "was not trained with --fast_dev_run"),
    ],
)
def test_what_a_run_would_ignore_is_refused(finished_run, started, capsys, use, arguments, message):
    with pytest.raises(SystemExit):
        recipe.main([f"--{use}_from_checkpoint", str(finished_run), *arguments])
    assert message in capsys.readouterr().err
    assert not started


@pytest.mark.parametrize("use", ["test", "resume"])
def test_the_first_commands_settings_may_be_repeated(finished_run, started, use):
    recipe.main([f"--{use}_from_checkpoint", str(finished_run), "--pmam", "demo", *QUICK, "runtime.inference_batch=3"])
    assert started[0].runtime.inference_batch == 3


def test_a_model_outside_a_run_takes_only_the_settings_of_scoring(started, capsys):
    recipe.main(["--test_from_checkpoint", "model", "max_clips=3"])
    assert started[0].max_clips == 3
    with pytest.raises(SystemExit):
        recipe.main(["--test_from_checkpoint", "model", "decode.clip_score=ignore"])
    assert "decode.clip_score would have no effect" in capsys.readouterr().err
