import os
import shutil
import time
from collections import Counter

import numpy as np
import pytest
from detecting import bursts, rows_of, stored_detector
from scipy.special import expit, logit

from pmam_plugin.corpus.load import load_corpus
from pmam_plugin.labels.tables import write_table
from pmam_plugin.prediction import predict
from pmam_plugin.prediction.batch.folder import ResultsFolder
from pmam_plugin.prediction.review.answers import detections_by_class
from pmam_plugin.prediction.review.precision import Calibration, choose_sample
from pmam_plugin.prepare.init import initialise

HOSTILE = '=A1 "<i>&$x$' if os.name == "posix" else "=A1 &$x$"


def test_the_few_confident_detections_of_a_rare_class_are_in_the_sample():
    rng = np.random.default_rng(0)
    confidences = np.concatenate([rng.uniform(0.1, 0.2, 10_000), rng.uniform(0.5, 1, 50)])
    sample = choose_sample(confidences, 50, rng)
    assert len(set(sample)) == 50
    assert 10 < (confidences[sample] > 0.5).sum() < 30


def test_intervals_cover_and_thresholds_reach_their_target_on_simulated_detections():
    rng = np.random.default_rng(0)
    covered, widths, reached = [], [], []
    for _ in range(40):
        confidences = rng.beta(1.5, 1, 300).round(2)
        right = rng.random(300) < expit(rng.uniform(-1, 1) + 1.5 * logit(confidences))
        sample = choose_sample(confidences, 50, rng)
        calibration = Calibration(confidences[sample], right[sample], sample, np.delete(confidences, sample))
        _, low, high = calibration.precision()
        covered.append(low <= right.mean() <= high)
        widths.append(high - low)
        if threshold := calibration.threshold(0.9):
            reached.append(right[confidences >= threshold].mean())
    assert np.mean(covered) >= 0.85
    assert max(widths) < 0.3
    assert len(reached) > 30
    assert np.quantile(reached, 0.1) > 0.88
    assert np.median(reached) < 0.99


def test_a_few_answers_give_a_wide_interval_and_all_answers_an_exact_precision():
    confidences, bouts = np.array([0.6, 0.7, 0.8, 0.9]), np.arange(4)
    assert Calibration(confidences, np.ones(4, bool), bouts, np.full(100, 0.8)).precision().low < 0.7
    assert Calibration(confidences, confidences > 0.65, bouts, np.zeros(0)).precision() == (0.75, 0.75, 0.75)


def test_many_right_answers_from_a_few_bouts_give_no_threshold():
    confidences, right = np.linspace(0.5, 1, 50), np.ones(50, bool)
    assert Calibration(confidences, right, np.arange(50), confidences).threshold(0.9) == 0.5
    assert Calibration(confidences, right, np.arange(50) % 4, confidences).threshold(0.9) is None


@pytest.fixture
def found(tmp_path):
    for number in range(8):
        bursts(tmp_path / f"audio/{HOSTILE} 2024051{number}_053000.wav", number, 2)
    predict(stored_detector(), [tmp_path / "audio"], tmp_path / "found", scores=False)
    return tmp_path / "found"


def test_answers_give_precision_thresholds_and_labels(found, tmp_path, pmam):
    by_class = detections_by_class(ResultsFolder(found).results(), ["Engine", "Siren"])
    sirens = by_class["Siren"]
    right = [one for one in sirens if one.confidence > 0.35]
    answers = [(one.key, "Yes" if one in right else "no") for one in sirens]
    write_table(tmp_path / "a.tsv", ["detection", "answer"], answers)
    write_table(tmp_path / "b.tsv", ["detection", "answer"], [(right[0].key, "no")])
    engines = sum(int(row["Engine"]) for row in rows_of(found / "counts.tsv"))
    assert "has no answers yet" in pmam("calibrate", found, status=1)
    assert "cannot be had" in pmam("calibrate", found, tmp_path / "a.tsv", tmp_path / "b.tsv", "--target", 0.99999)
    pmam("calibrate", found, "--apply", "--target", 0.7)
    row = rows_of(found / "precision.tsv")[-1]
    assert [int(row[key]) for key in ("yes", "no", "unsure")] == [len(right) - 1, len(sirens) - len(right), 1]
    assert float(row["low"]) - 0.001 <= len(right) / len(sirens) <= float(row["high"]) + 0.001
    counts = rows_of(found / "counts.tsv")
    assert sum(int(one["Siren"]) for one in counts) == int(row["kept"]) < len(sirens)
    assert sum(int(one["Engine"]) for one in counts) == engines
    labels = [row["event_label"] for row in rows_of(found / "reviewed_labels.tsv")]
    assert (labels.count("Annotated: Siren"), labels.count("Siren")) == (len(sirens) - 1, len(right) - 1)
    write_table(tmp_path / "c.tsv", ["detection", "answer"], [(by_class["Engine"][0].key, "yes")])
    pmam("calibrate", found, tmp_path / "c.tsv")
    data = initialise(tmp_path / "audio", [found / "reviewed_labels.tsv"], tmp_path / "data", validation=0, test=0)
    recordings = load_corpus(data).splits["strong"].recordings
    events = Counter(event.label for recording in recordings for event in recording.events)
    assert events == {"Siren": len(right) - 1, "Engine": 1}
    judged = [stretch for recording in recordings[1:] for stretch in recording.judged_for]
    assert {stretch.label for stretch in judged} == {"Siren"}
    assert all(recording.unjudged == ((0, 2),) for recording in recordings[1:])
    assert "no detections to review" in pmam("review", found, "--out", tmp_path / "r", "--classes", "siren", status=1)
    for bad, message in (((right[0].key, "yse"), "line 2: the answer is"), (("0 1 2 Owl", "no"), "no such detection")):
        write_table(tmp_path / "b.tsv", ["detection", "answer"], [bad])
        assert message in pmam("calibrate", found, tmp_path / "b.tsv", status=1)


def test_activity_draws_the_classes_that_were_detected(found, pmam):
    pmam("activity", found)
    page = (found / "activity.html").read_text(encoding="utf-8")
    assert page.count("data:image/svg+xml") == 2
    assert "Never detected: Beep, Chirp, Hiss." in page


@pytest.fixture
def browser(tmp_path):
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("no Chromium with its driver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in ["headless", "disable-gpu", "disable-background-networking", "disable-component-update"]:
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.add_experimental_option("prefs", {"download.default_directory": str(tmp_path)})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_page_takes_keys_keeps_answers_and_saves_them(browser, found, tmp_path, pmam):
    def text(name):
        return browser.find_element("id", name).text

    def press(keys):
        browser.find_element("tag name", "body").send_keys(keys)

    pmam("review", found, "--out", tmp_path / "review", "--per-class", 3)
    browser.get((tmp_path / "review/review.html").as_uri())
    assert text("question") == "Is this Engine?"
    assert HOSTILE in text("place")
    plot, mark = (browser.find_element("id", name).rect for name in ("plot", "mark"))
    item = browser.execute_script("return items[0]")
    expected = (np.array(item["marked"]) - item["seconds"][0]) / np.ptp(item["seconds"]) * plot["width"] + plot["x"]
    assert [mark["x"], mark["x"] + mark["width"]] == pytest.approx(expected, abs=2)
    press("yyn\ue012uN")  # with the left arrow
    wait_for(lambda: browser.execute_script("return sound.duration > 0.5 && sound.currentTime > 0"))
    browser.refresh()
    assert (text("question"), text("status"), text("place")[:6]) == ("Is this Siren?", "4 of 6 answered.", "2 of 3")
    press("s")
    wait_for((tmp_path / "answers.tsv").exists)
    assert [row["answer"] for row in rows_of(tmp_path / "answers.tsv")] == ["yes", "yes", "unsure", "no"]
    assert all(row["in_recording"].startswith(f"'{HOSTILE}") for row in rows_of(tmp_path / "answers.tsv"))
    assert browser.get_log("browser") == []
    pmam("calibrate", found, tmp_path / "answers.tsv")
    counts = {row["event_label"]: row["yes"] + row["no"] + row["unsure"] for row in rows_of(found / "precision.tsv")}
    assert (counts["Engine"], counts["Siren"]) == ("201", "010")
