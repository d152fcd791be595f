import copy
import functools
import itertools
import math
import threading

import pytest
import torch
from conftest import quick_config, random_batch, tiny_model

from pmam_plugin.config import load_config
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.errors import TrainingError
from pmam_plugin.models.storage import read_weights
from pmam_plugin.training.cluster.processes import Cluster
from pmam_plugin.training.keep_best import KeepBest
from pmam_plugin.training.loop import fit
from pmam_plugin.training.losses import FINETUNE_LOSSES, info_nce, prototype_bce, similarity, weak_loss
from pmam_plugin.training.masked_prediction import MaskedPrediction
from pmam_plugin.training.mean_teacher import MeanTeacher, loss_weights
from pmam_plugin.training.schedules import consistency_weight, learning_rate_factor

PLAN = BatchPlan([(range(6), 6)], seed=0)
STILL = "{shift: 0, mixup: 0, filter_db: 0, warp: 0}"


class SameBatch:
    def __init__(self, batch):
        self.batch = batch

    def __getitem__(self, _):
        return self.batch


def phase_of(name, model, *overrides, batch=None):
    config, clips = quick_config(*overrides), SameBatch(batch or random_batch(model.trunk.grid))
    if name == "pretrain":
        return MaskedPrediction(model.trunk, torch.randn(4, 8), config.pretrain, clips, PLAN)
    return MeanTeacher(model, config.finetune, name, clips, PLAN)


def train(phase, *overrides):
    fit(phase, Cluster(quick_config(*overrides).runtime))


def changed(model, before):
    assert model.state_dict().keys() == before.keys()
    return {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}


def whole_loss(phase, batch):
    torch.manual_seed(1)
    return phase.losses(phase.draw_step(batch))


def test_equations_3_to_5_by_hand():
    means = torch.tensor([[2.0, 0], [0, 5], [-1, 0]])
    cosines = similarity(torch.tensor([[3.0, 4]]), means)  # 0.6, 0.8 and -0.6, which the leaky ReLU makes -0.12
    gamma, logits = [0.7, 0.2, 0.1], [2, 6, -12.4]
    p = [1 / (1 + math.exp(-logit)) for logit in logits]
    total = sum(-g * math.log(q) - (1 - g) * math.log(1 - q) for g, q in zip(gamma, p, strict=True))
    assert prototype_bce(cosines, torch.tensor([gamma]), 0.1).item() * 3 == pytest.approx(total, rel=1e-5)
    expected = -math.log(math.exp(6) / (math.exp(6) + math.exp(8) + math.exp(-6)))
    assert info_nce(cosines, torch.tensor([gamma]), 0.1).item() == pytest.approx(expected, rel=1e-5)


def test_the_papers_schedules():
    config = load_config("pmam")
    head, full = config.finetune.head, config.finetune.full
    assert [learning_rate_factor(e, config.pretrain) for e in (0, 10, 20, 30)] == pytest.approx(
        [1, 1, 0.68729, 0.22313], abs=1e-5
    )
    assert [learning_rate_factor(e, full) for e in (0.5, 1, 15, 30)] == pytest.approx([0.55, 1, 1, 0.22313], abs=1e-5)
    assert [consistency_weight(e, head) for e in (0, 4, 8, 14)] == [0, 1, 2, 2]
    assert [consistency_weight(e, full) for e in (0, 7.5, 15, 29)] == pytest.approx([0.26771, 20, 40, 40], abs=1e-3)


def test_the_prototype_loss_covers_masked_frames_alone(monkeypatch):
    model = tiny_model()
    phase, batch = phase_of("pretrain", model, f"pretrain.augment={STILL}"), random_batch(model.trunk.grid)
    monkeypatch.setattr(phase.mask, "draw", lambda valid: valid & (torch.arange(50) < 20))
    loss = whole_loss(phase, batch)["masked"]
    batch.pseudo[:, 20:] = 0
    assert whole_loss(phase, batch)["masked"] == loss
    batch.pseudo[:, 19] = 0
    assert whole_loss(phase, batch)["masked"] != loss


def test_the_context_network_is_given_the_token_for_masked_frames():
    model, seen = tiny_model(), []
    phase = phase_of("pretrain", model, "pretrain.mask.ratio=0.8")
    model.trunk.context.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    whole_loss(phase, random_batch(model.trunk.grid))
    assert (seen[0] == phase.mask.token).all(-1).sum(1).tolist() == [40] * 6


@pytest.mark.parametrize("name", ["pretrain", "full"])
def test_targets_that_are_padding_masked_or_absent_count_for_nothing(name):
    model = tiny_model()
    batch = random_batch(model.trunk.grid)
    batch.valid[:, 30:], batch.class_mask[:, 2] = False, False
    phase = phase_of(name, model, f"pretrain.augment={STILL}", f"finetune.augment={STILL}")
    loss = whole_loss(phase, batch)["loss"]
    batch.pseudo[:, 30:] = batch.strong[:, 30:] = batch.strong[..., 2] = batch.weak[:, 2] = 0.5
    batch.strong[~batch.has_strong] = batch.weak[~batch.has_weak] = 0.5
    assert whole_loss(phase, batch)["loss"] == loss


@pytest.mark.parametrize("augment", [STILL, "{mixup: 1, mixup_beta: [2, 2]}", "{mixup: 1, mixup_pairing: groups}"])
def test_what_was_not_judged_counts_in_no_supervised_loss(augment):
    model = tiny_model()
    batch = random_batch(model.trunk.grid)
    judged = torch.ones_like(batch.strong)
    judged[0, 10:30, 1] = batch.weak[0, 1] = 0
    batch.weak[3, 1] = 1  # its partner in mixup
    phase = phase_of("full", model, f"finetune.augment={augment}")
    batch = batch._replace(judged=judged)
    loss = whole_loss(phase, batch)["loss"]
    batch.strong[0, 10:30, 1] = 0.5
    assert whole_loss(phase, batch)["loss"] == loss
    batch.strong[0, 10:30, 0] = 0.5
    assert whole_loss(phase, batch)["loss"] != loss

    step = phase.draw_step(batch)
    unsure = step.batch.judged.amin(1) == 0
    assert unsure[0, 1]
    assert torch.equal(step.weights.weak > 0, batch.has_weak[:, None] & ~unsure)


def test_a_tag_does_not_require_the_sound_in_every_clip_of_its_recording():
    batch = random_batch(tiny_model().trunk.grid, 1, 2)._replace(weak=torch.tensor([[1.0, 0]]))
    losses = weak_loss(torch.full((1, 2), 0.2), batch._replace(tagged_elsewhere=torch.full((1, 2), 0.5)))
    assert losses[0].tolist() == pytest.approx([-math.log(0.6), -math.log(0.8)], abs=1e-5)


def test_model_labelled_clips_count_in_the_frame_loss_and_keep_their_weak_loss():
    batch = random_batch(tiny_model().trunk.grid)
    settings = quick_config("finetune.weak_from_strong=false").finetune
    weights = loss_weights(batch._replace(self_labelled=~batch.has_strong), settings)
    assert weights.strong.all()
    assert weights.weak.any(1).tolist() == [False, True, False] * 2


def test_without_a_consistency_loss_the_teacher_is_not_run():
    model = tiny_model()
    phase = phase_of("full", model, "finetune.full.consistency=0")
    phase.teacher.register_forward_pre_hook(lambda *_: pytest.fail("the teacher was run"))
    step = phase.draw_step(random_batch(model.trunk.grid))
    assert step.teacher_mel is None
    assert "consistency" not in phase.losses(step)


def test_the_mean_teacher_loss_is_the_stated_sum():
    model = tiny_model("model.cnn=null")
    batch = random_batch(model.trunk.grid)
    phase = phase_of("full", model, f"finetune.augment={STILL}", "finetune.full={consistency: 3, ramp_epochs: 0}")
    torch.nn.init.normal_(phase.teacher.heads["frames"].weight, std=0.1)
    torch.nn.init.normal_(phase.teacher.heads["tags"].weight)
    student, teacher = (network(model.trunk.prepare(batch)) for network in (model, phase.teacher))
    bce, mse = torch.nn.functional.binary_cross_entropy, torch.nn.functional.mse_loss
    strong, weak = batch.has_strong, batch.has_weak
    supervised = bce(student.frames[strong], batch.strong[strong]) + 0.5 * bce(student.clip[weak], batch.weak[weak])
    supervised += 2 * bce(student.tags[weak], batch.weak[weak])
    consistency = (
        mse(student.frames, teacher.frames)
        + 0.5 * mse(student.clip, teacher.clip)
        + 2 * mse(student.tags, teacher.tags)
    )
    torch.testing.assert_close(whole_loss(phase, batch)["loss"], supervised + 3 * consistency)


def test_fine_tuning_takes_its_loss_by_name_and_replays_another_packages_only_if_it_asks(monkeypatch):
    def absolute(probabilities, targets):
        return (probabilities - targets).abs()

    monkeypatch.setitem(FINETUNE_LOSSES, "absolute", absolute)
    model = tiny_model("model.cnn=null")
    batch = random_batch(model.trunk.grid)
    phase = phase_of("full", model, f"finetune.augment={STILL}", "finetune.loss=absolute")
    output, losses = model(model.trunk.prepare(batch)), whole_loss(phase, batch)
    torch.testing.assert_close(losses["strong"], absolute(output.frames, batch.strong)[batch.has_strong].mean())
    torch.testing.assert_close(losses["weak"], absolute(output.clip, batch.weak)[batch.has_weak].mean())
    torch.testing.assert_close(losses["tagging"], absolute(output.tags, batch.weak)[batch.has_weak].mean())
    assert phase_of("full", model).can_be_replayed()
    assert not phase.can_be_replayed()
    absolute.allows_cuda_graph = True
    assert phase.can_be_replayed()


@pytest.mark.parametrize("blocks", [0, 4])
def test_a_backbone_with_nothing_for_lora_to_adapt_learns_unless_it_is_frozen(blocks):
    model = tiny_model("model.backbone.options={layers: 0}")
    before = copy.deepcopy(model.state_dict())
    train(phase_of("pretrain", model, f"pretrain.lora.blocks={blocks}"))
    assert ("trunk.encoder.backbone.stem.weight" in changed(model, before)) == (blocks > 0)


def test_pretraining_changes_the_backbone_by_low_rank_updates_of_its_last_blocks():
    model = tiny_model("model.backbone.options={layers: 3}")
    before = copy.deepcopy(model.state_dict())
    train(phase_of("pretrain", model, "pretrain.lora={blocks: 2, rank: 2}"))
    moved = changed(model, before)
    adapted = {f"trunk.encoder.backbone.blocks.{block}.{layer}.weight" for block in (1, 2) for layer in (1, 3)}
    assert moved == adapted | {name for name in before if ".backbone." not in name and not name.startswith("heads")}
    for name in adapted:
        assert torch.linalg.matrix_rank(model.state_dict()[name] - before[name], atol=1e-6) == 2


@pytest.mark.parametrize(
    ("name", "override", "stays"),
    [
        ("head", "seed=1", ["trunk."]),
        ("full", "seed=1", ["cnn_weight"]),
        ("full", "finetune.full.backbone_rate=0", ["cnn_weight", ".backbone."]),
    ],
)
def test_fine_tuning_changes_only_the_intended_weights(name, override, stays):
    model = tiny_model()
    before = copy.deepcopy(model.state_dict())
    phase = phase_of(name, model, override)
    train(phase)
    expected = {key for key in before if not any(part in key for part in stays)}
    assert changed(model, before) == expected
    assert changed(phase.teacher, before) == {key for key in expected if "num_batches" not in key}


def test_each_part_gets_its_own_rate():
    model = tiny_model()
    rates = "finetune.full={rate: 3, classifier_rate: 4, backbone_rate: 1, top_blocks: 1, top_blocks_factor: 2}"
    groups = phase_of("full", model, rates).configure_optimizers().param_groups
    rate_of = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    parts = [model.trunk.backbone.blocks[0], model.trunk.backbone.blocks[1], model.trunk.context, model.heads]
    assert [{rate_of[parameter] for parameter in part.parameters()} for part in parts] == [{1}, {2}, {3}, {4}]


def test_scoring_in_the_background_keeps_the_validated_weights_and_survives_a_restart(tmp_path):
    biases, training_went_on, stopped = [], threading.Event(), threading.Event()

    def score(epoch):
        if not stopped.is_set():
            assert training_went_on.wait(30)
            raise InterruptedError
        return {1: 0.9, 2: 0.1, 3: 0.2}[epoch]

    def train_once():
        phase = phase_of("full", tiny_model())

        def validate(network):
            biases.append(network.heads["frames"].bias.detach().clone())
            return functools.partial(score, phase.global_step // 2)

        phase.student.register_forward_hook(lambda *_: training_went_on.set() if biases else None)
        keep_best = KeepBest(tmp_path / "best.safetensors", 1, validate, in_background=True)
        fit(phase, Cluster(quick_config().runtime), folder=tmp_path, callbacks=[keep_best])
        return keep_best

    with pytest.raises(InterruptedError):
        train_once()
    stopped.set()
    assert train_once().best() == {"score": 0.9, "epoch": 1, "model": "teacher"}
    assert torch.equal(read_weights(tmp_path / "best.safetensors")["heads.frames.bias"], biases[0])


def test_the_teacher_is_the_moving_average_of_the_student():
    model, history = tiny_model(), []
    phase = phase_of("full", model, "finetune.ema=0.7")
    update = phase.on_train_batch_end
    phase.on_train_batch_end = lambda *_: (history.append(model.heads["frames"].bias.detach().clone()), update())
    train(phase)
    expected = sum(history[:3]) / 3
    for bias in history[3:]:
        expected = 0.7 * expected + 0.3 * bias
    assert len(history) == 6
    torch.testing.assert_close(phase.teacher.heads["frames"].bias, expected)


@pytest.mark.parametrize("name", ["pretrain", "full"])
def test_accumulation_leaves_the_steps_the_teacher_and_the_result_as_they_are(name):
    phases = []
    for parts in (1, 4):
        torch.manual_seed(0)
        phases.append(phase_of(name, tiny_model("model.cnn=null")))
        train(phases[-1], f"runtime.accumulate={parts}")
    assert phases[0].global_step == phases[1].global_step

    # Adam turns the rounding noise of a gradient that is zero in theory into whole steps. The softmax cancels the
    # keys' bias, and the slowest sinusoids of position, which are all but constant.
    def determined(name, value):
        if name.endswith("qkv.bias"):
            return value.view(3, -1)[[0, 2]]
        return value[:, :-16] if name.endswith("position.weight") else value

    whole, split = ({k: determined(k, v) for k, v in phase.state_dict().items()} for phase in phases)
    torch.testing.assert_close(whole, split, atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["pretrain", "full"])
def test_a_loss_that_is_not_finite_stops_training(name):
    model = tiny_model()
    model.trunk.context.norm.bias.data[0] = math.nan
    with pytest.raises(TrainingError, match="not finite at step 1"):
        train(phase_of(name, model))


@pytest.mark.parametrize("name", ["pretrain", "full"])
@pytest.mark.parametrize(
    "runtime",
    [
        "{precision: bf16}",
        pytest.param("{gpus: 1, precision: bf16}", marks=pytest.mark.gpu),
        pytest.param("{gpus: 1, precision: fp16}", marks=pytest.mark.gpu),
    ],
)
def test_mixed_precision_keeps_losses_and_weights_in_fp32(name, runtime):
    model, seen = tiny_model(), []
    phase = phase_of(name, model)
    backward = phase.manual_backward
    phase.manual_backward = lambda loss: (seen.append(loss.dtype), backward(loss))
    model.trunk.context.blocks[0].mlp.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    train(phase, f"runtime={runtime}")
    assert seen[0].itemsize == 2
    assert {seen[-1], *(parameter.dtype for parameter in model.parameters())} == {torch.float32}


def test_a_bad_loss_is_reported_with_its_step_before_any_checkpoint_holds_its_weights(tmp_path):
    model, calls = tiny_model(), itertools.count(1)
    phase = phase_of("pretrain", model, "pretrain={epochs: 2, steps_per_epoch: 3}")
    model.trunk.context.register_forward_hook(lambda _, __, output: output * (math.nan if next(calls) == 5 else 1))
    with pytest.raises(TrainingError, match="not finite at step 5"):
        fit(phase, Cluster(quick_config().runtime), folder=tmp_path)
    assert all(weight.isfinite().all() for weight in torch.load(tmp_path / "last.ckpt")["state_dict"].values())
