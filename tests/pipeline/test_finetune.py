import pytest
import torch
from conftest import edited_data, quick_config
from safetensors.torch import load_file

from pmam_plugin import pipeline


@pytest.mark.parametrize("continues", [False, True])
def test_self_trainings_second_model_starts_from_the_trunk_or_from_the_first(data_file, tmp_path, continues):
    settings = ["pretrain.iterations=0", "finetune={self_training: true, head: {epochs: 0}, full: {epochs: 1}}"]
    data = edited_data(data_file, tmp_path / "data.yaml", without=["synth_val", "test"])
    pipeline.run(quick_config(*settings, f"student_continues={continues}"), data, tmp_path / "run")
    first, second = (
        load_file(next(tmp_path.glob(f"run/stages/{name}-full-*/model/model.safetensors")))["heads.frames.weight"]
        for name in ("labeller", "finetune")
    )
    assert torch.allclose(first, second, atol=0.01) == continues
