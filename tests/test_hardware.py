import pytest
import torch

from pmam_plugin.errors import InputError
from pmam_plugin.hardware import choose_device


def test_a_visible_gpu_that_runs_no_kernel_gets_one_message_with_a_way_out(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nA page of advice")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(InputError, match=r"'cuda' cannot be used: CUDA error: no kernel image.*\n.*CUDA_VISIBLE_DEV"):
        choose_device()
