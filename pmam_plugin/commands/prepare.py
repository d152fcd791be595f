"""Commands that make and check a corpus."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pmam_plugin.commands.options import Data, NewFolder, Seed
from pmam_plugin.errors import InputError


def init(
    folder: Annotated[Path, Argument(help="Recordings, at any depth. Those with no labels become unlabelled audio.")],
    out: Annotated[
        Path, Option(help="Gets data.yaml and its tables. The same again adds labels and keeps the splits.")
    ],
    labels: Annotated[list[Path] | None, Argument(help="Tables, Audacity or Raven files, or their folders.")] = None,
    validation: Annotated[float, Option(help="Share of the recordings with timed labels.")] = 0.15,
    test: Annotated[float, Option(help="Likewise.")] = 0.15,
    group: Annotated[str | None, Option(help="A regular expression. Paths with the same match stay together.")] = None,
    classes: Annotated[
        list[str] | None, Option(metavar="A,B", help="The only classes wanted. Other labels become background.")
    ] = None,
    merge: Annotated[
        list[str] | None, Option(metavar="CLASS=A,B", help="Make one class of several labels. Can be repeated.")
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=HEADER",
            help="Which column is filename, onset, offset, duration, event_label or confidence. Can be repeated.",
        ),
    ] = None,
    tags: Annotated[bool, Option("--tags", help="Tables with no onset hold tags, whatever numbers they have.")] = False,
    point_seconds: Annotated[
        float | None, Option(min=0.001, max=60, help="A length for events that have none.")
    ] = None,
    channel: Annotated[int | None, Option(min=1, help="Hear only this channel, counted from 1.")] = None,
    seed: Seed = 0,
) -> None:
    """Write a data.yaml for your own recordings and labels, split by recording."""
    from pmam_plugin.corpus.data_file import read_options
    from pmam_plugin.prepare.init import initialise

    merged: dict[str, list[str]] = {}
    for name, listed in _assignments("--merge", merge):
        merged.setdefault(name, []).extend(_names(listed))
    given = {
        "only_classes": [name for listed in classes or () for name in _names(listed)],
        "merge_classes": merged,
        "columns": dict(_assignments("--column", column)),
        "channel": channel,
    }
    data = initialise(
        folder,
        labels or [],
        out,
        validation=validation,
        test=test,
        group=group,
        seed=seed,
        options=read_options(given, "pmam init"),
        as_tags=tags,
        point_seconds=point_seconds,
    )
    _summarise(data)


def suggest(
    run: Annotated[Path, Argument(help="A run, even one that had no labels.")],
    folder: Annotated[Path, Argument(help="Recordings, at any depth.")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    minutes: Annotated[float, Option(help="Of audio to suggest.")] = 10,
    seconds: Annotated[float | None, Option(help="The longest stretch; by default 3, or more for long frames.")] = None,
    search_hours: Annotated[float, Option(help="Of more audio than this, an even sample is searched.")] = 10,
    channel: Annotated[int | None, Option(min=1, help="Hear only this channel; by default as in the run.")] = None,
    device: Annotated[str | None, Option(help="cpu or cuda:1; by default a GPU, if any.")] = None,
    seed: Seed = 0,
) -> None:
    """Pick the stretches most worth labelling, for Raven or Audacity. `init` takes the corrected files back."""
    from pmam_plugin import labelling
    from pmam_plugin.labels.suggestions import PAGE

    suggestions = labelling.suggest(
        run,
        folder,
        out,
        minutes=minutes,
        seconds=seconds,
        search_hours=search_hours,
        channel=channel,
        device=device,
        seed=seed,
    )
    recordings = {suggestion.recording for suggestion in suggestions}
    print(f"{len(suggestions)} stretches of {len(recordings)} recordings are suggested. Begin with {out / PAGE}")


def _assignments(option: str, values: list[str] | None) -> list[tuple[str, str]]:
    assignments = []
    for value in values or ():
        name, sign, content = value.partition("=")
        if not sign or not name.strip():
            raise InputError(f"{option}: '{value}' needs the form NAME=VALUE.")
        assignments.append((name.strip(), content.strip()))
    return assignments


def _names(listed: str) -> list[str]:
    """Commas part them, or semicolons where a name has a comma."""
    return [name.strip() for name in listed.split(";" if ";" in listed else ",") if name.strip()]


def synthesize(
    sound_bank: Annotated[Path, Argument(help="Holds a folder of isolated sounds for each class.")],
    out: NewFolder,
    clips: Annotated[int, Option(min=1, help="For training. Validation and test get a fifth as many each.")] = 500,
    seconds: Annotated[float, Option(min=1, max=600, help="Length of a clip.")] = 10,
    sample_rate: Annotated[int, Option("--rate", min=200, max=500_000, help="Sample rate.")] = 32_000,
    backgrounds: Annotated[Path | None, Option(help="Recordings to use in place of noise.")] = None,
    seed: Seed = 0,
) -> None:
    """Mix strongly labelled soundscapes from isolated sounds."""
    from pmam_plugin.prepare import synthesize as mixer

    data = mixer.synthesize(
        sound_bank, out, clips=clips, seconds=seconds, sample_rate=sample_rate, backgrounds=backgrounds, seed=seed
    )
    _summarise(data)


def _summarise(data: Path) -> None:
    from pmam_plugin.corpus.load import load_corpus
    from pmam_plugin.corpus.summary import describe

    print(f"{describe(load_corpus(data))}\nTrain with --data {data}")


def check(data: Data) -> None:
    """Read every label and decode every audio file, then summarise the splits."""
    from pmam_plugin.corpus.summary import check_corpus

    print(check_corpus(data))


def download(
    out: Annotated[Path, Argument(help="Gets the audio, the labels and data.yaml.")],
    jobs: Annotated[int, Option(min=1, help="Clips fetched at a time.")] = 3,
) -> None:
    """Fetch DESED. The same command again continues, and retries the clips that are missing."""
    from pmam_plugin.prepare.download import download_desed

    if missing := download_desed(out, jobs):
        print(f"{len(missing)} clips could not be had; they are listed in {out / 'missing.tsv'}.")
    print(f"Train with --data {out / 'data.yaml'}")


COMMANDS = (init, suggest, synthesize, check, download)
