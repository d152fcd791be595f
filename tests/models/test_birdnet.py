import os
import zipfile

import numpy as np
import pytest
import torch
from conftest import noise

from pmam_plugin import Detector, pipeline
from pmam_plugin.config import load_config
from pmam_plugin.demo import make_corpus
from pmam_plugin.errors import InputError
from pmam_plugin.labelling import suggest
from pmam_plugin.models.backbones import birdnet
from pmam_plugin.models.backbones.birdnet import Birdnet

flatbuffers = pytest.importorskip("flatbuffers")
tflite = pytest.importorskip("ai_edge_litert.schema_py_generated")
STAGE_OUTPUTS = (294, 370, 465, 541)  # tensors of the published file


def write_tflite(path, constants):
    """A file in which one operator uses each of those arrays in turn."""
    graph = tflite.SubGraphT(tensors=[], operators=[])
    model = tflite.ModelT(subgraphs=[graph], buffers=[])
    for number, values in enumerate(constants):
        model.buffers.append(tflite.BufferT(data=np.frombuffer(np.float32(values).tobytes(), np.uint8)))
        graph.tensors.append(tflite.TensorT(shape=list(np.shape(values)), buffer=number))
        graph.operators.append(tflite.OperatorT(inputs=[number, -1]))
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


@pytest.fixture(scope="module")
def random_file(tmp_path_factory):
    constants = [1e-6, 0.5, 2.0]
    for window, _ in birdnet.SPECTROGRAMS:
        constants += [np.hanning(window), np.eye(birdnet.BANDS, window // 2 + 1), 0.2]
    constants += [[0.2, 3], [-0.6, -0.3]]
    for layer in (module for module in Birdnet().modules() if isinstance(module, torch.nn.Conv2d)):
        order = (0, 2, 3, 1) if layer.groups == 1 else (1, 2, 3, 0)
        constants += [layer.weight.detach().permute(order).numpy(), layer.bias.detach().numpy()]
    return write_tflite(tmp_path_factory.mktemp("birdnet") / "random.tflite", constants)


@pytest.mark.skipif("PMAM_BIRDNET" not in os.environ, reason="PMAM_BIRDNET names no file")
@pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")
def test_its_maps_are_those_of_the_published_network():
    from ai_edge_litert.interpreter import Interpreter

    audio = noise(3, 48_000) * np.sin(np.linspace(0, 9, 144_000, dtype=np.float32)) ** 4
    theirs = Interpreter(os.environ["PMAM_BIRDNET"], experimental_preserve_all_tensors=True)
    theirs.allocate_tensors()
    theirs.set_tensor(0, audio[None])
    theirs.invoke()
    ours = Birdnet.pretrained(None).embed(torch.from_numpy(audio)[None])[0].detach().numpy()
    for number, tensor in enumerate(STAGE_OUTPUTS):
        maps = theirs.get_tensor(tensor)[0].swapaxes(0, 1)
        own, ours = np.split(ours, [maps[0].size], 1)
        np.testing.assert_allclose(own[:: 2**number], maps.reshape(len(maps), -1), atol=5e-3)


def test_the_makers_archive_is_downloaded_unless_a_file_is_named(random_file, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "published.zip", "w") as archive:
        archive.write(random_file, birdnet.PUBLISHED_FILE)
    monkeypatch.setattr(birdnet, "PUBLISHED", (tmp_path / "published.zip").as_uri())
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.delenv("PMAM_BIRDNET", raising=False)
    torch.testing.assert_close(Birdnet.pretrained(None).state_dict(), Birdnet.pretrained(str(random_file)).state_dict())


def test_another_file_is_an_error_that_names_it(random_file, tmp_path):
    (tmp_path / "cut.tflite").write_bytes(random_file.read_bytes()[:1_000_000])
    (tmp_path / "page.tflite").write_text("<html>Not found</html>")
    write_tflite(tmp_path / "other.tflite", [np.ones(3)] * 200)
    for name in ("cut", "page", "other", "absent"):
        with pytest.raises(InputError, match=rf"{name}\.tflite"):
            Birdnet.pretrained(str(tmp_path / f"{name}.tflite"))


def test_birds_quick_suggests_before_it_has_labels_and_records_the_licence(random_file, tmp_path, monkeypatch):
    monkeypatch.setenv("PMAM_BIRDNET", str(random_file))
    config = load_config("birds_quick", ["report=false", "runtime.gpus=0"], fast_dev_run=True)
    unlabelled = make_corpus(tmp_path / "unlabelled", {"unlabeled": 2}, seconds=3)
    pipeline.run(config, unlabelled, tmp_path / "first")
    assert suggest(tmp_path / "first", unlabelled.parent / "unlabeled", tmp_path / "round", minutes=0.05)

    pipeline.run(config, make_corpus(tmp_path / "labelled", {"strong": 6}, seconds=3), tmp_path / "second")
    assert "CC BY-NC-SA" in (tmp_path / "second/model/model.json").read_text()
    monkeypatch.delenv("PMAM_BIRDNET")
    assert Detector.load(tmp_path / "second").scores(noise(4), 16_000).end == 4
