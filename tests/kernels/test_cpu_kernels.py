"""Each speed-up gives what torch's own operations give, and one switch turns them all off."""

import pytest
import torch
from conftest import quick_crnn, random_batch, tiny_model
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compilers import nop

from pmam_plugin.config.settings import LoraSettings
from pmam_plugin.kernels import attention, switch
from pmam_plugin.kernels.compiling import compilable, compiling
from pmam_plugin.kernels.cuda_graph import allows_cuda_graph
from pmam_plugin.kernels.dropout import Dropout
from pmam_plugin.kernels.switch import is_on, speedups
from pmam_plugin.models.backbones.whisper import Whisper
from pmam_plugin.models.building import add_heads, build_trunk
from pmam_plugin.training.masked_prediction import add_lora


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize(
    ("dtype", "size", "tolerance"), [(torch.float64, 1, 1e-10), (torch.float64, 6, 1e-8), (torch.bfloat16, 1, 0.03)]
)
def test_piecewise_attention_and_its_gradients_equal_the_fused_routes(monkeypatch, relative, dtype, size, tolerance):
    monkeypatch.setattr(attention, "QUERY_CHUNK", 8)
    monkeypatch.setattr(attention, "CACHED_SCORES", 400)
    shapes = [(2, 20, 3, 3, 8), *([(3, 1, 8), (3, 1, 8), (3, 40, 8)] if relative else [])]
    qkv, *parts = inputs = [(size * torch.randn(shape, dtype=torch.float64)).requires_grad_() for shape in shapes]
    valid, probe = torch.rand(2, 20) > 0.3 if relative else None, torch.randn(2, 20, 3, 8)
    fused = attention._fused(qkv, attention.Relative(*parts) if relative else None, valid).transpose(1, 2)
    piecewise = attention._Piecewise.apply(qkv.to(dtype), valid, *(part.to(dtype) for part in parts)).double()
    ours, theirs = ([output, *torch.autograd.grad((output * probe).sum(), inputs)] for output in (piecewise, fused))
    assert all((a - b).norm() < tolerance * b.norm() for a, b in zip(ours, theirs, strict=True))


def test_dropout_drops_its_share_independently_and_follows_the_seed():
    maps, outputs = torch.ones(8, 6, 50, 41).to(memory_format=torch.channels_last), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outputs.append(Dropout(0.2)(maps))
    assert outputs[0].unique().tolist() == [0, 1.25]
    assert torch.equal(outputs[0], outputs[1])
    assert (outputs[0].mean((0, 2, 3)) - 1).abs().max() < 0.02
    assert ((outputs[0] == 0) & (outputs[2] == 0)).float().mean().item() == pytest.approx(0.04, abs=0.003)
    assert torch.equal(Dropout(0.2).eval()(maps), maps)


def own_backward_passes(tensor):
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return [node for node in seen if isinstance(node, torch.autograd.function.BackwardCFunction)]


@pytest.mark.parametrize("name", ["whisper", "ffd_crnn"])
def test_the_switch_leaves_only_torchs_operations_and_the_same_gradients(name, whisper_folder):
    if name == "whisper":
        model = tiny_model(f"model.backbone={{name: whisper, weights: {whisper_folder}}}")
    else:
        model = add_heads(build_trunk(quick_crnn(name).model, 2), ["a", "b", "c"])
    batch = model.eval().trunk.prepare(random_batch(model.trunk.grid, 2))
    batch.valid[0, 20:] = False
    fast = model(batch).frames
    with speedups(False), speedups(True):
        plain = model(batch).frames
    assert is_on("attention")
    assert own_backward_passes(fast)
    assert not own_backward_passes(plain)
    weights = list(model.parameters())
    results = ([out, *torch.autograd.grad(out.mean(), weights, materialize_grads=True)] for out in (fast, plain))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("lora", [None, LoraSettings()])
def test_the_compiler_can_trace_a_whole_block(lora, whisper_folder):
    backbone = Whisper.pretrained(str(whisper_folder))
    add_lora(backbone, lora)
    block, tokens = backbone.blocks[0], torch.randn(1, 5, 32)
    torch.testing.assert_close(torch.compile(block, fullgraph=True, backend="eager")(tokens), block(tokens))


def test_a_network_with_a_foreign_part_or_a_hook_gets_no_cuda_graph_unless_it_asks():
    class Foreign(torch.nn.Linear):
        pass

    class Asking(torch.nn.Sequential):
        allows_cuda_graph = True

    class Derived(Asking):
        pass

    model = tiny_model()
    assert allows_cuda_graph(model)
    for part, allowed in ((Foreign(1, 1), False), (Derived(), False), (Asking(Foreign(1, 1)), True)):
        model.trunk.context.norm = part
        assert allows_cuda_graph(model) == allowed
    model.trunk.context.norm[0].register_forward_hook(lambda *_: None)
    assert not allows_cuda_graph(model)


@pytest.mark.parametrize("failing", ["fw_compiler", "bw_compiler"])
def test_a_compiler_that_fails_is_left_out_with_one_warning(monkeypatch, caplog, failing):
    def fail(*_):
        raise OSError("no libcuda.so")

    backend = aot_autograd(**{"fw_compiler": nop, "bw_compiler": nop, failing: fail})
    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_with(function, backend=backend))
    monkeypatch.setattr(switch, "_failed", ())
    torch.compiler.reset()
    square, values = compilable(lambda values: values.square().sum()), torch.ones(2, requires_grad=True)
    with compiling():
        with pytest.raises(AttributeError):
            compilable(lambda values: values.an_error_of_its_own())(values)
        assert is_on("compile")
        for _ in range(2):
            square(values).backward()
    assert values.grad.tolist() == [4, 4]
    (warning,) = (record.message for record in caplog.records if record.name.startswith("pmam_plugin"))
    assert "without torch.compile" in warning and "libcuda" in warning
