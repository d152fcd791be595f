import shutil

import pytest
import torch

from pmam_plugin.errors import InputError
from pmam_plugin.hardware import choose_device
from pmam_plugin.kernels.switch import describe_device, speedups


def test_a_visible_gpu_that_runs_no_kernel_gets_one_message_with_a_way_out(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nA page of advice")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(InputError, match=r"'cuda' cannot be used: CUDA error: no kernel image.*\n.*CUDA_VISIBLE_DEV"):
        choose_device()


@pytest.mark.parametrize(("device", "words"), [("mps", "Apple's GPUs are not supported"), ("gpu", "Choose cpu, cuda")])
def test_other_devices_are_refused_by_name(device, words):
    with pytest.raises(InputError, match=f"'{device}' cannot be used.*{words}"):
        choose_device(device)


@pytest.mark.parametrize(
    ("driver", "built", "visible", "ending"),
    [
        (None, False, "0", "Speed-ups available: the CPU kernels."),
        ("nvidia-smi", False, "0", "is built without CUDA."),
        ("nvidia-smi", True, "", "CUDA_VISIBLE_DEVICES hides every GPU."),
        ("nvidia-smi", True, "0", f"It needs an NVIDIA driver for CUDA {torch.version.cuda}."),
    ],
)
def test_one_line_says_why_a_gpu_is_not_used(monkeypatch, driver, built, visible, ending):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(shutil, "which", lambda _: driver)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    line = describe_device(torch.device("cpu"), "fp32")
    assert line.startswith("Device: CPU. Precision: fp32.") and line.endswith(ending)
    with speedups(False):
        assert "Speed-ups available: none." in describe_device(torch.device("cpu"), "fp32")
