import pytest
import torch
from torch import nn

from pmam_plugin.kernels.switch import without
from pmam_plugin.models.backbones.efficientnet import EfficientNet


@pytest.fixture
def backbone():
    backbone = EfficientNet(bands=32)
    with torch.no_grad():
        for norm in (module for module in backbone.modules() if isinstance(module, nn.BatchNorm2d)):
            for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                values.uniform_(0.5, 1.5)
    return backbone.eval()


@torch.no_grad()
def test_a_settled_backbone_gives_the_same_frames_without_its_norms(backbone):
    mel = torch.randn(2, 64, 32)
    expected = backbone(mel)
    state = backbone.state_dict().keys()
    backbone.settle("fp32")
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(backbone(mel), expected, rtol=1e-4, atol=1e-4)
    assert [event.name for event in profile.events()].count("aten::batch_norm") == 1  # of the frames
    assert backbone.state_dict().keys() == state
    with without("folding"):
        assert backbone(mel).equal(expected)
    calls = []
    backbone.net["blocks"][2].register_forward_hook(lambda *_: calls.append(1))
    assert backbone(mel).equal(expected) and calls


def fused_step(net):
    """It leaves torch's count of changes as it was."""
    weight = net["conv_stem"].weight
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], lr=0.1, fused=True).step()


CHANGES = {
    "one value": lambda net: net["conv_stem"].weight[5, 1, 1, 1].add_(1),
    "a fused optimiser": fused_step,
    "in place": lambda net: net["conv_stem"].weight.neg_(),
    "through data": lambda net: net["blocks"][3][0].conv_pw.weight.data.neg_(),
    "new data": lambda net: setattr(net["bn1"].bias, "data", torch.zeros(32)),
    "a statistic": lambda net: net["bn1"].running_var.mul_(2),
    "a state": lambda net: net.load_state_dict(EfficientNet(bands=32).net.state_dict()),
    "a module": lambda net: setattr(net["bn1"], "act", nn.Tanh().eval()),
    "a norm's mode": lambda net: net["bn1"].train(),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_to_a_settled_backbone_is_used(backbone, change):
    mel = torch.randn(1, 64, 32)
    backbone.settle("fp32")
    backbone(mel)
    CHANGES[change](backbone.net)
    frames = backbone(mel)
    with without("folding"):
        assert frames.equal(backbone(mel))


@torch.inference_mode()
def test_a_change_is_used_where_torch_counts_none():
    backbone, mel = EfficientNet(bands=32).eval(), torch.randn(1, 64, 32)
    backbone.settle("fp32")
    backbone.net["conv_stem"].weight[5, 1, 1, 1].add_(1)
    frames = backbone(mel)
    with without("folding"):
        assert frames.equal(backbone(mel))
