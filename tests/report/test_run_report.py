import io
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.stats
import soundfile
from conftest import edited_data, quick_config, results_of
from reading_pages import HOSTILE, embedded

from pmam_plugin import pipeline
from pmam_plugin.console import show_results
from pmam_plugin.prototypes.diagnosis import point_biserial
from pmam_plugin.report.listening import playable, playback_note


def test_point_biserial_equals_scipys():
    rng = np.random.default_rng(0)
    truth, pseudo = rng.random((200, 2)) > 0.6, rng.random((200, 3))
    rows = [*truth.T, ~truth.any(1)]
    expected = [[scipy.stats.pointbiserialr(row, column).statistic for column in pseudo.T] for row in rows]
    np.testing.assert_allclose(point_biserial(pseudo, truth), expected)


def test_a_runs_report_has_its_figures_and_sounds_and_escapes_names(data_file, tmp_path):
    copy = shutil.copytree(data_file.parent, tmp_path / "data")
    for table in copy.glob("*.tsv"):
        table.write_text(table.read_text().replace("Beep", HOSTILE))
    for clip in (copy / "unlabeled").iterdir():
        clip.rename(clip.with_name(f"<script>{clip.name}"))
    results = pipeline.run(quick_config("report=true", "finetune.full.epochs=0"), copy / "data.yaml", tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;unlabeled" in page
    assert "//" not in re.sub(r'"data:[^"]+"', "", page)
    texts = ["".join(ElementTree.fromstring(figure).itertext()) for figure in embedded(page, "image/svg+xml")]
    assert len(texts) == 2 * 2 + 4
    assert HOSTILE in texts[1]
    assert "None" in texts[1]
    assert all(word in texts[-1] for word in ("Prototype", "Truth", "Detected"))
    sounds = [soundfile.read(io.BytesIO(sound))[0] for sound in embedded(page, "audio/mpeg")]
    mistakes = len(results["assessment"]["mistakes"])
    assert 0 < mistakes == len(embedded(page, "image/jpeg"))
    assert 2 * 4 * 2 < len(sounds) - mistakes <= 2 * 4 * 3
    assert all(sound.std() > 0.01 for sound in sounds)
    assert all(len(sound) == 16_000 for sound in sounds[mistakes:])
    assert re.findall(r'<a href="#(\w+)">[A-Z]', page) == re.findall(r'<h2 id="(\w+)"', page)
    assert "<h1>Report on run</h1>" in page
    assert "/data</code>: 8 strong recordings" in page
    assert page.count(", threshold ") == mistakes
    assert min(results["class_correlation"]) > 0.1


def test_with_no_labels_the_report_still_plays_the_prototypes(data_file, tmp_path):
    data = edited_data(data_file, tmp_path / "data.yaml", without={"strong", "synth", "weak", "synth_val", "test"})
    pipeline.run(quick_config("report=true", "pretrain.iterations=1"), data, tmp_path / "run")
    assert len(embedded((tmp_path / "run/report.html").read_text(), "audio/mpeg")) >= 4


@pytest.mark.parametrize(
    ("pitch", "sample_rate", "heard", "note"),
    [(45_000, 256_000, 5625, "8 times slower"), (20, 1000, 320, "16 times faster"), (12_000, 32_000, 12_000, "")],
)
def test_sounds_above_and_below_hearing_are_played_within_it(pitch, sample_rate, heard, note):
    tone = np.sin(2 * np.pi * pitch * np.arange(16_000) / sample_rate).astype(np.float32)
    sound, played_rate = soundfile.read(io.BytesIO(*embedded(f'"{playable(tone, sample_rate)}"', "audio/mpeg")))
    assert np.abs(np.fft.rfft(sound)).argmax() * played_rate / len(sound) == pytest.approx(heard, rel=0.01)
    assert note in playback_note(sample_rate)


def test_a_run_ends_with_a_table_by_class_at_the_thresholds_that_predict_uses(finished_run, detector, caplog):
    results = results_of(finished_run)
    assessment = results["assessment"]
    assert {name: row["threshold"] for name, row in assessment["by_class"].items()} == detector.chosen().thresholds
    with caplog.at_level("INFO", "pmam_plugin"):
        show_results(results, finished_run)
    for name, figures in results["test"][assessment["method"]]["per_class"].items():
        row = assessment["by_class"][name]
        counts = rf"{row['training_events']} +\d+ +{row['events']} +{row['detected']}"
        assert re.search(rf"{name} +{counts} +{figures['ap']:.2f} ", caplog.text)
    assert assessment["verdicts"][0] in caplog.text


def test_without_a_test_the_table_is_of_validation_and_without_that_the_threshold_is_the_settings(data_file, tmp_path):
    config = quick_config("pretrain.iterations=0", "finetune.full.epochs=0", "selection.threshold=0.25")
    untested = pipeline.run(config, edited_data(data_file, tmp_path / "a.yaml", without={"test"}), tmp_path / "a")
    assert untested["assessment"]["split"] == "synth_val"
    assert "the figures flatter it" in untested["assessment"]["verdicts"][-1]
    untuned = pipeline.run(config, edited_data(data_file, tmp_path / "b.yaml", without={"synth_val"}), tmp_path / "b")
    assert {row["threshold"] for row in untuned["assessment"]["by_class"].values()} == {0.25}
