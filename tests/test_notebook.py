import json

import matplotlib.pyplot as plt
from conftest import ROOT

CELLS = json.loads((ROOT / "docs/notebook.ipynb").read_text(encoding="utf-8"))["cells"]
CODE = [cell for cell in CELLS if cell["cell_type"] == "code"]


def test_the_notebook_is_stored_without_outputs():
    assert all(cell["outputs"] == [] and cell["execution_count"] is None for cell in CODE)


def test_the_notebook_trains_a_detector_that_finds_events(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: plt.savefig("shown.png"))
    names = {}
    for cell in CODE:
        exec("".join(cell["source"]), names)
    plt.close("all")

    assert names["by_class"]["ap"].mean() > 0.5
    assert names["events"]
    assert (tmp_path / "shown.png").exists()
