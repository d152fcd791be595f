"""What makes a GPU fast leaves the result as it is."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from conftest import ROOT, quick_config, quick_crnn, random_batch
from lightning.pytorch import Callback

from pmam_plugin.data.sampling import BatchPlan
from pmam_plugin.kernels import attention
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.training.cluster.processes import Cluster
from pmam_plugin.training.loop import fit
from pmam_plugin.training.masked_prediction import MaskedPrediction
from pmam_plugin.training.mean_teacher import MeanTeacher

STEPS = 12
LONGER = f"{{epochs: 2, steps_per_epoch: {STEPS // 2}}}"


def attention_gap(length, size, device, dtype):
    """The kernels' largest relative error, over the output and every gradient."""
    with torch.inference_mode():
        ours, theirs = attention.by_triton_and_torch(torch.device(device), dtype, 3, size, length)
    return max(((a - b).norm() / b.norm()).item() for a, b in zip(ours, theirs, strict=True))


def test_the_attention_kernels_equal_the_plain_route_in_tritons_interpreter():
    pytest.importorskip("triton")
    program = "from test_gpu import *\n"
    program += "print(max(attention_gap(n, 16, 'cpu', torch.float32) for n in (9, 64, 150)))"
    gap = subprocess.check_output(
        [sys.executable, "-c", program], cwd=ROOT / "tests/kernels", env=os.environ | {"TRITON_INTERPRET": "1"}
    )
    assert float(gap) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.02), (torch.float16, 0.003)])
@pytest.mark.parametrize(("length", "size"), [(1000, 32), (50, 16), (256, 64)])
def test_the_attention_kernels_equal_the_plain_route(length, size, dtype, tolerance):
    assert attention_gap(length, size, "cuda", dtype) < tolerance


class Clips:
    def __init__(self, grid):
        self.batch = random_batch(grid, 30)

    def __getitem__(self, positions):
        return self.batch.rows(positions)


class Record(Callback):
    def __init__(self):
        self.losses = []

    def on_before_optimizer_step(self, _trainer, phase, _optimizer):
        if not self.losses:
            self.gradients = {name: p.grad.cpu() for name, p in phase.named_parameters() if p.grad is not None}
        self.losses.append(phase.unread[-1]["loss"].item())
        self.replayed = bool(phase.replay and phase.replay.recording)


def trained(name, *overrides, change=lambda model: None):
    """The losses, the first gradients, how far the weights and statistics moved, and whether steps were replayed."""
    settings = [f"pretrain={LONGER}", f"finetune.full={LONGER}", "runtime={gpus: 1, workers: 0}", *overrides]
    config = quick_crnn(name, *settings) if "crnn" in name else quick_config(*settings)
    torch.manual_seed(0)
    model = add_heads(build_trunk(config.model, 2), ["a", "b", "c"])
    change(model)
    clips, plan, record = Clips(model.trunk.grid), BatchPlan([(range(30), 6)], seed=0), Record()
    if name == "pretrain":
        phase = MaskedPrediction(model.trunk, torch.randn(4, 8), config.pretrain, clips, plan)
    else:
        phase = MeanTeacher(model, config.finetune, "full", clips, plan)
    watched = model.trunk.context if name == "pretrain" else phase.teacher
    before = copy.deepcopy(watched.state_dict())
    fit(phase, Cluster(config.runtime), callbacks=[record])
    after = watched.state_dict()
    record.moved = torch.cat([(after[key].cpu() - value).flatten() for key, value in before.items()])
    return record


def assert_alike(ours, theirs, tolerance):
    np.testing.assert_allclose(ours.losses, theirs.losses, rtol=tolerance)
    assert (ours.moved - theirs.moved).norm() < 10 * tolerance * theirs.moved.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["pretrain", "full", "ffd_crnn"])
@pytest.mark.parametrize("runtime", ["{precision: fp32}", "{precision: bf16, accumulate: 2}", "{precision: fp16}"])
def test_replayed_steps_train_as_called_ones_do(name, runtime):
    replayed, called = (trained(name, f"runtime={runtime}", f"runtime.cuda_graph={on}") for on in ("true", "false"))
    assert (replayed.replayed, called.replayed) == (True, False)
    assert_alike(replayed, called, 0.002 if "fp32" in runtime else 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "factor", [lambda x: x.std().item(), lambda _: float(torch.rand(())), lambda _: np.random.rand()]
)
def test_a_network_that_needs_the_cpu_is_not_replayed_even_if_it_asks(factor):
    class Scaling(torch.nn.Module):
        allows_cuda_graph = True

        def forward(self, frames):
            return frames * factor(frames)

    record = trained("full", change=lambda model: setattr(model.trunk.context, "norm", Scaling()))
    assert (len(record.losses), record.replayed) == (STEPS, False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["pretrain", "full", "crnn", "ffd_crnn"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_compiled_steps_train_as_eager_ones_do(name, precision):
    """Without dropout, as the compiler draws other masks. Rounding hides a wrong gradient in bf16, but not in fp32."""
    still = ["model.cnn.dropout=0", f"runtime.precision={precision}"]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compiled, eager = (trained(name, *still, f"runtime.compile={on}") for on in ("true", "false"))
    assert compiled.replayed
    assert compiled.gradients.keys() == eager.gradients.keys()
    if precision == "fp32":
        weights = {name: gradient for name, gradient in eager.gradients.items() if gradient.ndim > 1}
        assert not [name for name, g in weights.items() if (compiled.gradients[name] - g).norm() > 0.01 * g.norm()]
    assert_alike(compiled, eager, 0.002 if precision == "fp32" else 0.02)
