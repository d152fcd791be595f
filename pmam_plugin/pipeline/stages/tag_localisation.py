"""Finding the clips of long recordings that hold their tags, with a first model that was trained on the whole."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from pmam_plugin.data.clips import Clips
from pmam_plugin.data.multiple_instance import FEW_PARTS, choose_witnesses
from pmam_plugin.files import MODEL
from pmam_plugin.models.storage import load_model
from pmam_plugin.pipeline.context import RunContext
from pmam_plugin.pipeline.stages.two_stage import tag_clips
from pmam_plugin.pipeline.store.stage import Stage

WITNESSES = "witnesses.npy"


def long_tagged_recordings(clips: Clips) -> list[list[int]]:
    """The positions of the clips of each recording that has tags and more than a few clips."""
    by_recording: dict[str, list[int]] = {}
    for position in clips.positions.get("weak", ()):
        recording = clips.clips[position].recording
        if recording.tags:
            by_recording.setdefault(recording.id, []).append(position)
    return [positions for positions in by_recording.values() if len(positions) > FEW_PARTS]


def locate_tags(run: RunContext, locator: Stage) -> Stage:
    """The stage that holds which clips the locator takes to hold each tag."""
    return run.stage("located-tags", {"locator": locator.id}, partial(_find_witnesses, run, locator))


def with_located_tags(clips: Clips, located: Stage) -> Clips:
    """The training clips, in which a long recording's tag counts only where that stage found it."""
    return replace(clips, witnesses=dict(zip(_positions(clips), np.load(located.folder / WITNESSES), strict=True)))


def _positions(clips: Clips) -> list[int]:
    return [position for positions in long_tagged_recordings(clips) for position in positions]


def _find_witnesses(run: RunContext, locator: Stage, folder: Path) -> None:
    clips = run.clips()
    tagging = tag_clips(run, load_model(locator.folder / MODEL), clips, _positions(clips), only_judged=False)
    ends = np.cumsum([len(positions) for positions in long_tagged_recordings(clips)])[:-1]
    recordings = zip(np.split(tagging.scores, ends), np.split(tagging.labels, ends), strict=True)
    witnesses = np.concatenate([choose_witnesses(scores, labels[0]) for scores, labels in recordings])
    run.cluster.on_main(partial(np.save, folder / WITNESSES, witnesses))
