import csv
import io
import json
import re
import shutil
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from conftest import results_of
from reading_pages import HOSTILE, embedded

from pmam_plugin.evaluation.metrics.summary import event_map, psds
from pmam_plugin.evaluation.postprocess import Filter, postprocess
from pmam_plugin.evaluation.reference import Reference
from pmam_plugin.evaluation.score_files import write_score_folder
from pmam_plugin.evaluation.scores import Scores
from pmam_plugin.labels.desed import write_strong
from pmam_plugin.labels.events import Event


def random_reference(rng, clips=60):
    starts = rng.uniform(0, 40, (clips, 2)).round(2)
    events = {
        f"c{clip}": sorted(
            Event(s, s + 15, name) for s, name in zip(starts[clip], "ab", strict=True) if rng.random() < 0.6
        )
        for clip in range(clips)
    }
    return Reference(events, {clip: float(rng.uniform(58, 60)) for clip in events}, clips)


def noisy_scores(rng, reference, noise):
    scores, edges = {}, np.arange(61.0)
    for clip, events in reference.events.items():
        values = rng.normal(0, noise, (60, 2))
        for event in events:
            values[round(event.onset) : round(event.offset), "ab".index(event.label)] += rng.uniform(0.3, 1)
        scores[clip] = Scores(edges, values.round(2), ("a", "b"))
    return scores


def fake_run(folder, template, reference, scores, **config):
    reference.write(folder / "reference")
    write_score_folder(folder / "scores/median", scores)
    results = template | {"config": template["config"] | config, "test": {"median": {}}}
    (folder / "results.json").write_text(json.dumps(results))
    return folder


def test_compare_groups_seeds_and_gives_intervals_tables_and_settings(finished_run, tmp_path, pmam):
    rng = np.random.default_rng(0)
    reference, template, values = random_reference(rng), results_of(finished_run), []
    for seed in (1, 2):
        scores = noisy_scores(rng, reference, 0.1)
        values.append(psds(scores, reference).value)
        fake_run(tmp_path / f"good_{seed}", template, reference, scores, seed=seed)
    fake_run(tmp_path / f"={HOSTILE}", template, reference, noisy_scores(rng, reference, 0.4), max_clips=7)
    write_score_folder(tmp_path / "stock", scores)
    runs = [tmp_path / name for name in ("good_1", "good_2", f"={HOSTILE}", "stock")]
    printed = pmam("compare", *runs, "--out", tmp_path / "out/report.html")

    assert re.search(rf"good +2 .* {np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}", printed)
    difference, low, high = map(float, re.search(r"good minus =\S+ +(\S+) \((\S+) to (\S+)\)", printed).groups())
    assert 0 < low < difference < high
    page = (tmp_path / "out/report.html").read_text()
    assert "<script" not in page
    assert "<td>max_clips</td><td>null</td><td>7</td>" in page
    assert "<td>seed</td>" not in page
    assert f"={HOSTILE}" in "".join(ElementTree.fromstring(embedded(page, "image/svg+xml")[0]).itertext())
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out/report.csv").read_text())))
    assert [row["system"] for row in rows] == ["good", f"'={HOSTILE}", "stock"]
    assert [float(rows[0]["psds1"]), float(rows[2]["psds1"])] == pytest.approx([np.mean(values), values[1]])
    assert (
        r"=\textless{}script\textgreater{}\$\textasciicircum{}\$\& & 1 &" in (tmp_path / "out/report.tex").read_text()
    )


def test_compare_refuses_other_clips_other_references_and_other_peoples_files(finished_run, tmp_path, pmam):
    rng = np.random.default_rng(0)
    reference, template, out = random_reference(rng), results_of(finished_run), tmp_path / "report.html"
    scores = noisy_scores(rng, reference, 0.2)
    run = fake_run(tmp_path / "run", template, reference, scores)
    fewer = fake_run(tmp_path / "fewer", template, reference.only(list(scores)[1:]), scores)
    moved = Reference(reference.events | {"c3": [Event(1, 2, "a")]}, reference.durations, 60)
    other = fake_run(tmp_path / "other", template, moved, scores)
    write_score_folder(tmp_path / "stock", {clip: scores[clip] for clip in reference.without_empty_clips().events})
    assert "different clips, so they cannot be ranked: c0" in pmam("compare", run, fewer, "--out", out, status=1)
    assert "different references, so they cannot be ranked: c3" in pmam("compare", run, other, "--out", out, status=1)
    assert "--dcase leaves such clips out" in pmam("compare", run, tmp_path / "stock", "--out", out, status=1)
    assert not out.exists()
    for _ in range(2):
        assert "+0.000 (+0.000 to +0.000)" in pmam("compare", run, tmp_path / "stock", "--out", out, "--dcase")
    (tmp_path / "labels.csv").write_text("mine")
    assert "labels.csv: is there already" in pmam("compare", run, "--out", tmp_path / "labels.html", status=1)


def test_compare_gives_a_real_runs_own_figures(finished_run, tmp_path, pmam):
    pmam("compare", finished_run, "--out", tmp_path / "report.html")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "report.csv").read_text())))
    expected = {method: metrics["psds2"] for method, metrics in results_of(finished_run)["test"].items()}
    assert {row["postprocessing"]: float(row["psds2"]) for row in rows} == pytest.approx(expected)


def test_compare_groups_the_stock_trainers_seeds_and_finds_their_labels(tmp_path, pmam):
    rng = np.random.default_rng(0)
    reference = random_reference(rng)
    reference.write(tmp_path / "data")
    write_strong(tmp_path / "data/maestro.tsv", {"street_1-000000-001000.wav": [Event(0, 2, "car")]})
    with_events = reference.without_empty_clips()
    data = {
        "test_tsv": "../data/labels.tsv",
        "test_dur": "../data/durations.tsv",
        "real_maestro_val_tsv": "../data/maestro.tsv",
    }
    folders = [tmp_path / "recipe/exp" / name for name in ("base/version_0", "base/version_1", "longer/version_0")]
    boxes = dict.fromkeys("ab", Filter.checked("sebb"))
    maps = []
    for seed, folder in enumerate(folders):
        scores = noisy_scores(rng, with_events, 0.1)
        maps.append(event_map(postprocess(scores, boxes), with_events))
        write_score_folder(folder / "metrics_test/teacher/scenario1/scores", scores)
        street = Scores(np.arange(11.0), np.array([[0.9], [0.1], *[[0.5]] * 8]), ("car",))
        write_score_folder(folder / "metrics_test/teacher/maestro/postprocessed", {"street_1": street})
        training = {"seed": seed, "n_epochs": 300 + 100 * (seed == 2)}
        (folder / "hparams.yaml").write_text(yaml.safe_dump({"data": data, "training": training, "log_dir": str(seed)}))
    printed = pmam("compare", *folders, "--out", tmp_path / "report.html")
    assert all(words in printed for words in ("mpAUC median", "without events are left out", "cSEBB at its defaults"))
    assert "Event mAP (95 % interval)" in printed
    assert "<td>stock.training.n_epochs</td><td>300</td><td>400</td>" in (tmp_path / "report.html").read_text()
    median, sebb, *_ = csv.DictReader(io.StringIO((tmp_path / "report.csv").read_text()))
    assert (median["system"], median["runs"], median["mpauc"]) == ("base", "2", "0.5")
    assert float(sebb["event_map"]) == pytest.approx(np.mean(maps[:2]))


def stock_run(folder, reference, seed, noise, **config):
    """As the stock trainer leaves it, with scores for eight of MAESTRO's recordings and cleaned lists."""
    rng, streets = np.random.default_rng(seed), [f"street_{take}" for take in range(8)]
    write_score_folder(folder / "metrics_test/teacher/scenario1/scores", noisy_scores(rng, reference, noise))
    reference.write(folder / "lists")
    (folder / "lists/labels.tsv").rename(folder / "lists/test_tsv.tsv")
    chunks = {f"{street}-000000-002000.wav": [Event(0, 8, "car")] for street in streets}
    write_strong(folder / "lists/real_maestro_val_tsv.tsv", chunks)
    cars = (np.arange(20) < 8)[:, None] + rng.normal(0, 4 * noise, (8, 20, 1))
    by_street = {street: Scores(np.arange(21.0), car, ("car",)) for street, car in zip(streets, cars, strict=True)}
    write_score_folder(folder / "metrics_test/teacher/maestro/postprocessed", by_street)
    data = {key: f"/moved/{seed}/lists/{key}.tsv" for key in ("test_tsv", "real_maestro_val_tsv")}
    (folder / "hparams.yaml").write_text(yaml.safe_dump({"data": data, "training": {"seed": seed}, **config}))
    return folder


def test_compare_groups_the_seeds_of_our_flags_and_ranks_them_as_the_challenge_does(tmp_path, pmam):
    reference, folders = random_reference(np.random.default_rng(0), 30).without_empty_clips(), []
    for seed in (1, 2):
        settings = {"config": {"seed": seed, "runtime": {"gpus": seed}, "model": {"width": 8}}, "by_hand": [str(seed)]}
        folders.append(stock_run(tmp_path / f"pmam/version_{seed}", reference, seed, 0.1, pmam=settings))
        folders.append(stock_run(tmp_path / f"crnn-{seed}/version_0", reference, seed, 0.3))
    folders.append(stock_run(tmp_path / "tested_again/version_0", reference, 2, 0.3))
    printed = pmam("compare", *folders, "--out", tmp_path / "report.html")

    assert re.search(r"tested_again.version_0 is left out, as it has the seed and the figures", printed)
    rows = csv.DictReader(io.StringIO((tmp_path / "report.csv").read_text()))
    ours, theirs = (row for row in rows if row["postprocessing"] == "median")
    assert [(row["system"], row["runs"]) for row in (ours, theirs)] == [("pmam", "2"), ("crnn", "2")]
    assert float(ours["ranking"]) == pytest.approx(float(ours["psds1"]) + float(ours["mpauc"]))
    widths = {}
    for metric, name in (("psds1", "PSDS1"), ("mpauc", "mpAUC"), ("ranking", r"PSDS1 \+ mpAUC")):
        found = re.search(rf"\n{name} \(95 % interval\).*\npmam minus crnn +(\S+) \((\S+) to (\S+)\)", printed)
        difference, low, high = map(float, found.groups())
        assert low < difference == pytest.approx(float(ours[metric]) - float(theirs[metric]), abs=1e-3)
        widths[metric] = high - low
    assert widths["ranking"] == pytest.approx(np.hypot(widths["psds1"], widths["mpauc"]), rel=0.15)

    shutil.rmtree(folders[0] / "metrics_test")
    assert "has not finished its test" in pmam("compare", *folders, "--out", tmp_path / "report.html", status=1)


def test_compare_leaves_a_runs_unjudged_stretches_out(finished_run, tmp_path, pmam):
    rng = np.random.default_rng(0)
    judged = random_reference(rng)
    partly = replace(judged, unjudged={clip: [(0.0, 20.0)] for clip in judged.events})
    scores = noisy_scores(rng, judged, 0.3)
    run = fake_run(tmp_path / "run", results_of(finished_run), partly, scores)
    pmam("compare", run, "--out", tmp_path / "report.html")
    (row,) = csv.DictReader(io.StringIO((tmp_path / "report.csv").read_text()))
    assert float(row["psds1"]) == pytest.approx(psds(scores, partly).value) != psds(scores, judged).value
    other = fake_run(tmp_path / "other", results_of(finished_run), judged, scores)
    assert "different references" in pmam("compare", run, other, "--out", tmp_path / "report.html", status=1)
