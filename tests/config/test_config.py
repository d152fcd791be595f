import pytest

from pmam_plugin.config import Config, load_config, preset_names
from pmam_plugin.config.loading import with_defaults
from pmam_plugin.errors import InputError


def flatten(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix: tree}
    return {k: v for key, value in tree.items() for k, v in flatten(value, f"{prefix}.{key}".lstrip(".")).items()}


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_loads_in_full_and_shortened(name):
    full, short = load_config(name), load_config(name, fast_dev_run=True)
    assert short.model == full.model
    assert short.pretrain.iterations == full.pretrain.iterations
    assert short.finetune.full.epochs == 1


def test_released_differs_from_the_paper_only_where_the_authors_config_does():
    paper, released = (flatten(load_config(name).model_dump()) for name in ("pmam", "pmam_released"))
    differing = {key for key in paper if paper[key] != released.get(key, "absent")}
    assert differing == {
        *("model.cnn.channels", "model.cnn.pooling", "model.local_windows"),
        *("pretrain.mask.ratio", "pretrain.mask.random_share", "pretrain.mask.kept_share"),
        *("pretrain.batch_size", "pretrain.head_rate", "finetune.classifiers_include_pooling"),
        *("pretrain.predictor_layers", "pretrain.rate", "pretrain.backbone_rate"),
        *("finetune.full.rate", "finetune.full.backbone_rate", "finetune.full.top_blocks_factor"),
    }


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("pretrain.iteratons=1", "Did you mean 'pretrain.iterations'"),
        ("pretrian.epochs=1", "Did you mean 'pretrain.epochs'"),
        ("iterations=1", "Did you mean 'pretrain.iterations'"),
        ("postprocess.sebb.tnue=false", "Did you mean 'postprocess.sebb.tune'"),
        ("pretrain.iterations=-1", "pretrain.iterations: Input should be greater"),
        ("pretrain.rate=.nan", "pretrain.rate"),
        ("model.width=100", "multiple of context.heads"),
        ("seed", "KEY=VALUE"),
        ("model.recurrent_width=8", "belongs to the other model.architecture"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(InputError, match=message):
        load_config("pmam", [override])


def test_a_file_extends_a_preset_and_overrides_come_last(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: small\nseed: 7\npretrain: {rate: 1e-3}\ndata: {fs: 1}")
    config = load_config(tmp_path / "mine.yaml", ["seed=8"])
    assert (config.seed, config.pretrain.rate, config.model.backbone.name) == (8, 1e-3, "efficientnet")


def test_an_empty_mapping_clears():
    assert load_config("pmam", ["postprocess.median.fixed={}"]).postprocess["median"].fixed == {}


def test_a_config_cannot_run_code(tmp_path):
    (tmp_path / "bad.yaml").write_text("seed: !!python/object/apply:os.getpid []")
    with pytest.raises(InputError, match="not valid YAML"):
        load_config(tmp_path / "bad.yaml")


def test_a_mistyped_preset_is_corrected():
    with pytest.raises(InputError, match="Did you mean 'small'"):
        load_config("smal")


def test_a_batch_keeps_its_labelled_clips_when_a_strongly_labelled_split_is_absent():
    batch = load_config("pmam").finetune.batch
    assert batch.for_splits(["strong", "synth", "weak"]) == {"strong": 4, "synth": 2, "weak": 6}
    assert batch.for_splits(["synth", "unlabeled"]) == {"synth": 6, "unlabeled": 6}
    assert batch.for_splits(["weak"]) == {"weak": 12}


def test_a_short_run_keeps_the_number_of_clips_that_was_asked_for():
    assert load_config("demo", fast_dev_run=True).max_clips == 2
    assert load_config("demo", ["max_clips=7"], fast_dev_run=True).max_clips == 7


def test_settings_given_by_hand_win_over_derived_ones_and_a_presets_do_not(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: demo\nmixtures: {speed: 1.1}")
    config = load_config(tmp_path / "mine.yaml", ["pretrain={epochs: 9}"])
    derived = with_defaults(config, {"mixtures.speed": 1.2, "pretrain.epochs": 3, "pretrain.batch_size": 5})
    assert (derived.mixtures.speed, derived.pretrain.epochs, derived.pretrain.batch_size) == (1.1, 9, 5)
    assert derived.is_given_by_hand("pretrain")
    assert not derived.is_given_by_hand("pretrain.batch_size")


def test_an_override_can_change_the_architecture():
    with pytest.raises(InputError, match="a CRNN is not pretrained"):
        load_config("pmam", ["model.architecture=crnn"])
    crnn = load_config("small", ["model.recurrent_width=8", "model.architecture=crnn", "pretrain.iterations=0"])
    assert crnn.model == load_config("baseline", ["model.recurrent_width=8"]).model
    assert load_config("crnn_small", ["model.architecture=pmam"]).model == Config().model
