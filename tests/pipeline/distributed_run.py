"""A two-process run that records what each rank does. test_distributed.py starts it."""

import sys
from pathlib import Path

import torch
from conftest import quick_config

from pmam_plugin import pipeline
from pmam_plugin.data.clips import Clips
from pmam_plugin.prediction import Scorer
from pmam_plugin.training.mean_teacher import MeanTeacher

data, out = map(Path, sys.argv[1:3])
record = {"batches": [], "teachers": [], "windows": 0, "written": []}
get_batch, end_step, score = Clips.__getitem__, MeanTeacher.on_train_batch_end, Scorer.score_windows


def noted_batch(clips, positions):
    record["batches"].append([(clips.clips[position].split, position) for position in positions])
    return get_batch(clips, positions)


def noted_step(phase, *arguments):
    end_step(phase, *arguments)
    record["teachers"].append(torch.cat([value.flatten() for value in phase.teacher.state_dict().values()]))


def noted_windows(scorer, windows):
    record["windows"] += len(windows) * any(out.glob("run/stages/test-*.partial"))
    return score(scorer, windows)


def note_writes(event, arguments):
    if event == "open" and "w" in str(arguments[1]):
        record["written"].append(str(arguments[0]))
    elif event == "os.rename":
        record["written"].append(str(arguments[1]))


Clips.__getitem__, MeanTeacher.on_train_batch_end, Scorer.score_windows = noted_batch, noted_step, noted_windows
sys.addaudithook(note_writes)
settings = ["runtime={cpu_processes: 2, accumulate: 2}", "model.feature_norm=position", "pretrain.iterations=1"]
pipeline.run(quick_config(*settings), data, out / "run")
torch.save(record, out / f"rank-{torch.distributed.get_rank()}.pt")
torch.distributed.barrier()
