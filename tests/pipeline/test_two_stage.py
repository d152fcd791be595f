import numpy as np
import pytest
import soundfile
from conftest import quick_config, quick_crnn

from pmam_plugin import pipeline
from pmam_plugin.labels.tables import read_table
from pmam_plugin.pipeline.stages.two_stage import best_thresholds
from pmam_plugin.training.mean_teacher import MeanTeacher


@pytest.mark.parametrize(
    "config", [quick_crnn("ffd_crnn"), quick_config("finetune.two_stage=true", "pretrain.iterations=0")]
)
def test_two_stages_see_no_times_and_then_the_taggers_labels(config, data_file, tmp_path, monkeypatch):
    inputs, seen = MeanTeacher.draw_step, []
    monkeypatch.setattr(MeanTeacher, "draw_step", lambda phase, batch: (seen.append(batch), inputs(phase, batch))[1])
    results = pipeline.run(config, data_file, tmp_path)
    first, second = seen[: len(seen) // 2], seen[len(seen) // 2 :]
    assert all((batch.has_strong.sum(), batch.has_weak.sum()) == (0, 5) for batch in first)
    assert all((batch.has_strong.sum(), batch.has_weak.sum()) == (3, 7) for batch in second)

    (table,) = tmp_path.glob("stages/pseudo-weak-*/model_labelled.tsv")
    tags = {
        row.cells["filename"]: row.cells["event_label"].split(",")
        for row in read_table(table, ["filename", "event_label"])
    }
    sounds = {name: soundfile.read(data_file.parent / "unlabeled" / name)[0] for name in tags}
    for batch in second:
        for audio, weak in zip(batch.audio[-2:], batch.weak[-2:], strict=True):
            (name,) = (name for name, sound in sounds.items() if np.allclose(sound, audio[:32_000], atol=1e-3))
            assert weak.tolist() == [label in tags[name] for label in results["classes"]]


def test_the_taggers_thresholds_give_the_best_f1():
    scores, labels = (
        np.array([[0.1, 0.9], [0.2, 0.9], [0.3, 0.9], [0.4, 0.9]]),
        np.array([[0, 0], [1, 0], [0, 0], [1, 0]]),
    )
    assert best_thresholds(scores, labels > 0).tolist() == [0.2, 0.5]
