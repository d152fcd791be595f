import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import results_of

from pmam_plugin import files
from pmam_plugin.errors import InputError
from pmam_plugin.host.checkpoint import load_stock_checkpoint


@pytest.fixture(scope="module")
def out(data_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    script, environment = Path(__file__).with_name("faulty_runs.py"), os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, script, data_file, folder], env=environment, check=True, timeout=600)
    return folder


@pytest.fixture(scope="module")
def record(out):
    return json.loads((out / "record.json").read_text())


def outcome(run):
    weights = files.content_fingerprint(run / "model"), files.content_fingerprint(run / "scores")
    return weights, results_of(run)["test"], results_of(run)["selected"]


def test_the_same_seed_gives_the_same_result(out):
    assert outcome(out / "twin") == outcome(out / "whole")


def test_a_killed_run_finishes_with_the_same_result_and_loses_at_most_an_epoch(out, record):
    killed = {name: facts for name, facts in record.items() if name.startswith("killed")}
    assert len({stage for facts in killed.values() for stage in facts["stages"]}) >= 4
    for name, facts in killed.items():
        assert facts["status"] or facts["finished"], name
        assert outcome(out / name) == outcome(out / "whole"), name
        assert (out / f"{name}.steps").stat().st_size <= (out / "whole.steps").stat().st_size + 2, name
        assert not list((out / name).rglob("*.draft")), name


@pytest.mark.parametrize("name", ["full-30000", "full-1000000"])
def test_a_full_disk_is_one_error_and_corrupts_nothing(out, record, name):
    log = (out / f"{name}.log").read_text()
    assert record[name]["status"] == 1
    assert "File too large: '" in log
    assert "Traceback" not in log
    assert outcome(out / name) == outcome(out / "whole")


def test_two_processes_share_a_cache_but_not_a_run(out, record):
    assert outcome(out / "cache-1") == outcome(out / "cache-2") == outcome(out / "same") == outcome(out / "whole")
    assert record["same"]["status"] == [0, 1]
    assert "another process is at work here" in (out / "same.log").read_text()


def test_a_foreign_checkpoint_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    torch.save({"hyper_parameters": Trap()}, tmp_path / "trap.ckpt")
    with pytest.raises(InputError, match="only weights"):
        load_stock_checkpoint(tmp_path / "trap.ckpt")
    assert not (tmp_path / "sprung").exists()
