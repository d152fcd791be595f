"""A speed-up that goes wrong changes no result. test_simulated.py runs these on the simulated GPU."""

import pytest
import simulated_gpu
import torch
from torch import nn

from pmam_plugin.config.model import ContextSettings
from pmam_plugin.kernels import attention, switch
from pmam_plugin.kernels.cuda_graph import Replay
from pmam_plugin.models.context import TransformerXl

STEPS = 12


@pytest.fixture(autouse=True)
def nothing_has_failed(monkeypatch):
    monkeypatch.setattr(switch, "_failed", ())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())
        self.gru = nn.GRU(2, 2, batch_first=True)
        self.factor = 1

    def backpropagate(self, inputs):
        loss = self.factor * self.gru(self.front(inputs))[0].square().mean()
        loss.backward()
        return {"loss": loss.detach()}


def trained(before_step, *, replays):
    torch.manual_seed(0)
    network = Recurrent().to("cuda")
    optimiser = torch.optim.SGD(network.parameters(), 0.1)
    work = Replay(network.backpropagate, network) if replays else network.backpropagate
    for step in range(1, STEPS + 1):
        before_step(network, step)
        work(torch.randn(4, 3, 2).to("cuda"))
        optimiser.step()
        optimiser.zero_grad()
    return {name: value.cpu() for name, value in network.state_dict().items()}


def assert_trains_as_without_a_graph(before_step=lambda *_: None):
    torch.testing.assert_close(*(trained(before_step, replays=on) for on in (True, False)), rtol=0, atol=0)


@pytest.mark.parametrize("change", [lambda network: network.to("cuda"), lambda network: network.front.eval()])
def test_a_graph_is_recorded_again_once_weights_have_moved_or_a_mode_has_changed(change, caplog):
    simulated_gpu.state.captures = 0
    assert_trains_as_without_a_graph(lambda network, step: step == 9 and change(network))
    assert simulated_gpu.state.captures == len([4, 5, 7, 9, 11])
    assert not caplog.records


def test_a_graph_that_has_frozen_a_number_is_dropped(caplog):
    assert_trains_as_without_a_graph(lambda network, step: setattr(network, "factor", step))
    (warning,) = caplog.messages
    assert "without the CUDA graph: a replayed step differs" in warning


@pytest.mark.parametrize("fault", ["a wrong gradient", "no capture"])
def test_a_graph_that_the_card_gets_wrong_is_dropped(fault, monkeypatch, caplog):
    def spoil(graph):
        if fault == "no capture":
            raise RuntimeError("CUDA error: operation failed during capture" + "\nA page of advice" * 40)
        for kernel, _, _, result in graph.calls:
            if kernel == torch.ops.aten.native_batch_norm_backward.default:
                result[1].fill_(torch.nan)

    monkeypatch.setattr(simulated_gpu.Graph, "replay", spoil)
    assert_trains_as_without_a_graph()
    (warning,) = caplog.messages
    assert "without the CUDA graph" in warning and len(warning) < 300 and "\n" not in warning


@pytest.mark.parametrize("fault", [None, "start", "output", "gradient"])
def test_the_triton_kernel_is_tried_once_even_in_inference_and_used_only_if_it_agrees(fault, monkeypatch, caplog):
    lengths = []

    def kernel(qkv, relative, valid):
        lengths.append(qkv.shape[1])
        if fault == "start":
            raise OSError("ptxas does not know this card")
        if fault == "gradient":
            relative = relative._replace(positions=2 * relative.positions - relative.positions.detach())
        return attention._fused(qkv, relative, valid).transpose(1, 2) * (1.2 if fault == "output" else 1)

    network = TransformerXl(32, ContextSettings(blocks=2, heads=2)).to("cuda")
    inputs = torch.randn(1, 9, 32).to("cuda"), torch.ones(1, 9, dtype=torch.bool, device="cuda")
    with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16):
        expected = network(*inputs)
        monkeypatch.setattr(attention, "_tiled", kernel)
        monkeypatch.setattr(attention, "runs_triton", lambda _: True)
        attention._passes_trial.cache_clear()
        generators = torch.get_rng_state(), torch.cuda.get_rng_state()
        assert network(*inputs).equal(expected)
    assert all(map(torch.equal, generators, (torch.get_rng_state(), torch.cuda.get_rng_state())))
    assert lengths == [attention.TRIAL_LENGTH, *([] if fault else [9, 9])]
    assert ["without the Triton kernel" in message for message in caplog.messages] == ([True] if fault else [])
