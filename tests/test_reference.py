"""Equality with the PMAM authors' implementation, from its outputs for made-up weights in tests/reference."""

import sys

import numpy as np
import pytest
import torch
from conftest import ROOT, random_batch
from reference import weights as made_up
from reference.checkpoints import RATES, state_dict

from pmam_plugin import Detector, cli
from pmam_plugin.audio.frames import FrameGrid
from pmam_plugin.config import load_config
from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.errors import InputError
from pmam_plugin.host.checkpoint import load_checkpoint
from pmam_plugin.models.backbones.passt import Passt
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.models.convert.pretrained_sed import under
from pmam_plugin.models.convert.released import convert_state, renamed
from pmam_plugin.models.front_ends import Band, PasstMel
from pmam_plugin.models.network import Output
from pmam_plugin.models.pooling import linear_softmax
from pmam_plugin.training.augment import warp_by_full_sine
from pmam_plugin.training.losses import prototype_logits, similarity
from pmam_plugin.training.masked_prediction import MaskedPrediction, MaskedStep
from pmam_plugin.training.mean_teacher import TeacherStep, choose_trainable, loss_weights, mean_teacher_losses
from pmam_plugin.training.optimiser import adamw
from pmam_plugin.training.schedules import consistency_weight, learning_rate_factor

RELEASED = load_config("pmam_released")
PROBABILITIES, FEATURES = 2e-5, 2e-4  # a tenth of what the specification allows
PRETRAINING_NAMES = {"mask_token": "mask.token", "mlm_mlp": "predictor", r"heads\.tags": "tagger"}


@pytest.fixture(scope="module")
def check():
    expected = np.load(ROOT / "tests/reference/expected.npz")

    def compare(name, ours, tolerance=FEATURES):
        ours = ours.detach() if isinstance(ours, torch.Tensor) else ours
        np.testing.assert_allclose(ours, expected[name], atol=tolerance, rtol=0, err_msg=name)

    compare.expected = expected
    return compare


def converted(state, folder):
    torch.save(state, folder / "best_teacher.pt")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match="0"):
        patch.setattr(sys, "argv", ["pmam", "convert", str(folder / "best_teacher.pt"), str(folder / "model")])
        cli.main()
    detector = Detector.load(folder / "model", "cpu", "fp32")
    for large in (folder / "best_teacher.pt", *folder.rglob("*.safetensors")):
        large.unlink()
    return detector


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    state = {f"module.{name}": value for name, value in state_dict("pmam_finetuned").items()}
    return converted(state, tmp_path_factory.mktemp("pmam"))


@pytest.fixture(scope="module")
def model(detector):
    return detector.members[0].model.eval()


def watch(modules):
    """Each module's first input and its output, from its last call, and the hooks to remove."""
    seen = {}

    def hook_for(name):
        return lambda _, inputs, output: seen.update({name: output, f"{name} input": inputs[0]})

    return seen, [module.register_forward_hook(hook_for(name)) for name, module in modules.items()]


def batch_of(model, audio):
    grid = model.trunk.grid
    padded, valid = (torch.from_numpy(array)[None] for array in grid.pad(audio.numpy()))
    return random_batch(grid, 1, 10)._replace(audio=padded, valid=valid)


def decoded(logits, temperature, valid=None):
    valid = torch.ones(logits.shape[:2], dtype=torch.bool) if valid is None else valid
    frames = (logits / temperature).sigmoid() * valid[..., None]
    return frames[0], linear_softmax(frames, valid)[0]


@pytest.fixture(scope="module")
def whole_clip(model):
    """One pass in training's route, and what each layer gave."""
    net, trunk = model.trunk.backbone.net, model.trunk
    layers = {"block1": net.blocks[0], "block10": net.blocks[9], "final": net.norm, "cnn": trunk.encoder.cnn}
    layers |= {"context1": trunk.context.blocks[0], "context": trunk.context, "summary": trunk.tag_pooling}
    seen, hooks = watch(layers | {"norm": trunk.encoder.norm})
    with torch.no_grad():
        batch = trunk.prepare(batch_of(model, made_up.waveform()))
        seen |= {"mel": batch.mel, "output": model(batch)}
    for hook in hooks:
        hook.remove()
    return seen


@pytest.fixture(scope="module")
def inference(detector, model):
    """One pass through the detector, with its local windows."""
    backbone, encoder, windows = model.trunk.backbone, model.trunk.encoder, []
    window_features, local_frames = backbone.window_features, encoder.local_frames
    seen, hooks = watch({"context": model.trunk.context, "logits": model.heads["frames"]})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backbone, "window_features", lambda mel: windows.append(window_features(mel)) or windows[-1])
        patch.setattr(encoder, "local_frames", lambda *given: seen.setdefault("local", local_frames(*given)))
        seen["scores"] = detector.scores(made_up.waveform().numpy(), made_up.RATE)
    for hook in hooks:
        hook.remove()
    return seen | {"windows": windows}


def test_every_layer_on_a_whole_clip(model, whole_clip, check):
    check("mel", whole_clip["mel"][0, ::9])
    for name in ("block1", "block10", "final"):
        check(f"passt.{name}", whole_clip[name][0, 2:].view(12, 99, 768).transpose(0, 1)[::7, :, ::16])
    check("pmam.pooled", model.trunk.encoder.pooled_frames(whole_clip["norm input"])[0, ::9, ::8])
    check("pmam.cnn", whole_clip["cnn"][0, ::3, ::8])
    for theirs, ours in {"merged": "context input", "context1": "context1", "context": "context"}.items():
        check(f"pmam.{theirs}", whole_clip[ours][0, ::9, ::8])
    check("pmam.tag_summary", whole_clip["summary"][0])
    for name, output in whole_clip["output"]._asdict().items():
        check(f"pmam.{name}", output[0], PROBABILITIES)


def test_a_converted_checkpoint_gives_their_scores_and_medians(detector, inference, check):
    check("pmam.step31.local", inference["local"][0, ::9, ::8])
    check("pmam.step31.merged", inference["context input"][0, ::9, ::8])
    frames, clip = decoded(inference["logits"], 0.5)
    check("pmam.step31.frames", frames, PROBABILITIES)
    check("pmam.step31.clip", clip, PROBABILITIES)
    check("pmam.step31.scores", inference["scores"].values, PROBABILITIES)
    check("pmam.step31.median", detector.postprocess(inference["scores"]).values, PROBABILITIES)


@torch.no_grad()
def test_the_teachers_windows(model, whole_clip, check, monkeypatch):
    encoder, seen = model.trunk.encoder, {}
    local_frames = encoder.local_frames
    monkeypatch.setattr(encoder, "local_frames", lambda *given: seen.setdefault("local", local_frames(*given)))
    output = model(model.trunk.prepare(batch_of(model, made_up.waveform())), as_teacher=True)
    check("pmam.step49.local", seen["local"][0, ::9, ::8])
    check("pmam.step49.frames", output.frames[0], PROBABILITIES)
    check("pmam.step49.clip", output.clip[0], PROBABILITIES)


@torch.no_grad()
def test_padding_counts_as_silence(model, check):
    batch = batch_of(model, made_up.waveform(234_567))
    check("pmam.short.tags", model(model.trunk.prepare(batch)).tags[0], PROBABILITIES)
    with model.without_local_windows():
        frames, clip = decoded(model.detect(batch.audio, batch.valid).logits, 0.5, batch.valid)
    check("pmam.short.frames", frames, PROBABILITIES)
    check("pmam.short.clip", clip, PROBABILITIES)


@torch.no_grad()
def test_mat_sed(inference, check, tmp_path, monkeypatch):
    model = converted(state_dict("matsed_finetuned"), tmp_path).members[0].model.eval()
    assert model.trunk.settings.model_copy(update={"local_windows": None}).model_dump(exclude={"backbone"}) == (
        load_config("mat_sed").model.model_dump(exclude={"backbone"})
    )
    batch = model.trunk.prepare(batch_of(model, made_up.waveform()))
    seen, _ = watch({"context": model.trunk.context, "norm": model.trunk.encoder.norm})
    for name, output in model(batch)._asdict().items():
        check(f"matsed.{name}", output[0], PROBABILITIES)
    check("matsed.pooled", seen["context input"][0, ::9, ::8])
    check("matsed.context", seen["context"][0, ::9, ::8])

    windows = iter(inference["windows"])  # PaSST has the same made-up weights in both networks
    monkeypatch.setattr(model.trunk.backbone, "window_features", lambda _: next(windows))
    frames, clip = decoded(model.frame_logits(batch.mel, batch.valid, seen["norm input"], local_windows=True), 0.5)
    check("matsed.step31.frames", frames, PROBABILITIES)
    check("matsed.step31.clip", clip, PROBABILITIES)


@pytest.fixture(scope="module")
def pretraining():
    state = convert_state(state_dict("pmam_pretrained"), RELEASED.model)
    trunk = build_trunk(RELEASED.model, backbone=Passt())
    trunk.load_state_dict(under("trunk.", state))
    phase = MaskedPrediction(trunk, made_up.prototype_means(), RELEASED.pretrain, None, BatchPlan([(range(1), 1)], 0))
    phase.mask.token.data.copy_(state["mask_token"].flatten())
    phase.predictor.load_state_dict(under("mlm_mlp.", state))
    phase.tagger.load_state_dict(under("heads.tags.", state))
    return phase


@torch.no_grad()
def test_pretrainings_outputs_and_losses(pretraining, check, monkeypatch):
    phase = pretraining.eval()
    only_the_token = phase.mask.settings.model_copy(update={"random_share": 0, "kept_share": 0})
    monkeypatch.setattr(phase.mask, "settings", only_the_token)
    batch = phase.trunk.prepare(batch_of(phase, made_up.waveform())._replace(pseudo=made_up.pseudo_labels()[None]))
    seen, _ = watch({"context": phase.trunk.context, "predictions": phase.predictor, "tags": phase.tagger})
    losses = phase.losses(MaskedStep.of(batch, made_up.mask()[None]))
    check("pretrain.context", seen["context"][0, ::9, ::8])
    check("pretrain.predictions", seen["predictions"][0, ::9, ::8])
    check("pretrain.logits", prototype_logits(similarity(seen["predictions"], phase.means), 0.1)[0, ::9])
    check("pretrain.tags", seen["tags"][0].sigmoid(), PROBABILITIES)
    for theirs, ours in {"prototypes": "masked", "tagging": "tagging", "total": "loss"}.items():
        check(f"pretrain.loss.{theirs}", losses[ours])


@pytest.mark.parametrize("preset", ["pmam_released", "pmam"])
def test_the_fine_tuning_loss(preset, check):
    case, settings, kind = made_up.loss_case(), load_config(preset).finetune, torch.arange(18) // 6
    batch = random_batch(FrameGrid(100, 1, 20), 18, 10)._replace(has_strong=kind == 0, has_weak=kind < 2)
    batch.strong[:6], batch.weak[6:12] = case["strong"], case["weak"]
    student, teacher = (
        Output(case[f"{who}_frames"], linear_softmax(case[f"{who}_frames"], batch.valid), case[f"{who}_tags"])
        for who in ("student", "teacher")
    )
    step = TeacherStep(batch, None, loss_weights(batch, settings), torch.tensor(40.0))
    losses = mean_teacher_losses(student, teacher, step, settings)
    for name in ("strong", "weak", "tagging", "frame_consistency", "clip_consistency", "tag_consistency"):
        check(f"finetune.loss.{name}", losses[name], PROBABILITIES)
    check("finetune.loss.total", losses["loss"])


@pytest.mark.parametrize("preset", ["pmam_released", "pmam"])
def test_the_schedules(preset, check):
    config = load_config(preset)
    for name, phase in {
        "pretrain": config.pretrain,
        "head": config.finetune.head,
        "full": config.finetune.full,
    }.items():
        schedules = [learning_rate_factor] if name == "pretrain" else [learning_rate_factor, consistency_weight]
        epochs = check.expected[f"schedule.{name}"][:, 0]
        check(f"schedule.{name}", [[epoch, *(schedule(epoch, phase) for schedule in schedules)] for epoch in epochs])


def test_the_augmentations(check):
    front_end, audio = PasstMel(), made_up.waveform()[None]
    check("augment.mel_7_14300", front_end.with_edges(audio, Band(7, 14_300))[0, ::9])
    check("augment.warp", warp_by_full_sine(front_end(audio), 0.025, phase=0.3)[0, ::9])


@pytest.mark.parametrize("phase", ["pretrain", "head", "full"])
def test_every_parameters_learning_rate(phase, pretraining):
    if phase == "pretrain":
        module, optimiser = pretraining, pretraining.configure_optimizers()
    else:
        module = add_heads(build_trunk(RELEASED.model, backbone=Passt()), list("abcdefghij"))
        optimiser = adamw(choose_trainable(module, RELEASED.finetune, phase), RELEASED.finetune.full.weight_decay)
    groups = {parameter: group for group in optimiser.param_groups for parameter in group["params"]}

    def comparable(name):
        """Their attention pools have other parts than ours, so each is compared as a whole."""
        name = name.replace(".base_layer", "").replace(".default.weight", "")
        pool, found, _ = name.partition("_pooling.")
        return pool if found else name

    ours = {(comparable(name), groups[p]["lr"] if p in groups else 0) for name, p in module.named_parameters()}
    theirs = set()
    for row in RATES:
        name, rate = renamed(row["name"]), row[phase]
        no_part = rate == "-" or row["name"].startswith("backbone.head") or ("lora" in name and rate == "0")
        if not no_part and not (phase == "pretrain" and name.startswith("heads.frames")):
            theirs.add((comparable(renamed(name, PRETRAINING_NAMES) if phase == "pretrain" else name), float(rate)))
    assert ours == theirs
    for name, parameter in module.named_parameters():
        if parameter in groups:
            assert groups[parameter]["weight_decay"] == (1 if phase == "pretrain" and ".backbone." in name else 1e-4)


def test_a_pretrained_or_partial_checkpoint_is_refused(tmp_path):
    state = {"decoder.encoder_blocks.0.norm1.weight": torch.ones(384)}
    torch.save(state, tmp_path / "part.pt")
    with pytest.raises(InputError, match=r"part\.pt: not the published PMAM or MAT-SED network"):
        load_checkpoint(tmp_path / "part.pt")
    torch.save(state | {"mask_token": torch.ones(1, 1, 384)}, tmp_path / "best_model.pt")
    with pytest.raises(InputError, match="is from pretraining"):
        load_checkpoint(tmp_path / "best_model.pt")
