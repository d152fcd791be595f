import h5py
import numpy as np
import soundfile
import torch
from conftest import edited_data, results_of

from pmam_plugin import recipe
from pmam_plugin.config import load_config
from pmam_plugin.models.building import build_trunk


def test_embedding_files_have_the_baselines_layout_and_the_recipe_trains_the_baseline_on_them(
    beats_file, data_file, tmp_path, pmam
):
    command = [
        "embed",
        "--data",
        data_file,
        "--weights",
        beats_file,
        "--out",
        tmp_path / "stored/beats",
        "runtime.precision=fp32",
    ]
    pmam(*command)
    assert "is there already" in pmam(*command, status=1)
    backbone = build_trunk(
        load_config("baseline", [f"model.backbone={{name: beats, weights: {beats_file}}}"]).model
    ).backbone.eval()
    with h5py.File(tmp_path / "stored/beats/weak_val.hdf5") as file:
        assert file["filenames"][2].decode() == "weak_00002"
        audio = torch.from_numpy(soundfile.read(data_file.parent / "weak/weak_00002.wav", dtype="float32")[0])
        np.testing.assert_allclose(file["frame_embeddings"][2], backbone.embed(audio[None])[0].T.detach(), atol=0.05)
        assert file["global_embeddings"].shape == (6, 32)

    conf = edited_data(data_file, tmp_path / "conf.yaml")
    conf.write_text(conf.read_text() + "pretrained: {model: beats, extracted_embeddings_dir: stored}\n")
    arguments = [
        "--conf_file",
        conf,
        "--log_dir",
        tmp_path / "run",
        "--fast_dev_run",
        "model.backbone.options.width=32",
    ]
    recipe.main([*map(str, arguments), "report=false"])
    assert results_of(tmp_path / "run")["config"]["model"]["architecture"] == "crnn"
    assert "reads stored embeddings" in pmam(
        "predict", tmp_path / "run", data_file.parent / "test", "--out", tmp_path / "p", status=1
    )
