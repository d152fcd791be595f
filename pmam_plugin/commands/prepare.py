"""Commands that make and check a corpus."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pmam_plugin.commands.options import Data, NewFolder, Seed
from pmam_plugin.errors import InputError


def init(
    out: Annotated[Path, Option(help="Gets data.yaml and its tables. It remembers its folder, labels and options.")],
    folder: Annotated[Path | None, Argument(help="Recordings, at any depth. Needed only the first time.")] = None,
    labels: Annotated[list[Path] | None, Argument(help="Tables, Audacity or Raven files, or their folders.")] = None,
    validation: Annotated[float | None, Option(help="Share of each class's events; 0.15 at first.")] = None,
    test: Annotated[float | None, Option(help="Likewise.")] = None,
    group: Annotated[str | None, Option(help="A regular expression. Paths with the same match stay together.")] = None,
    classes: Annotated[
        list[str] | None, Option(metavar="A,B", help="The only classes wanted. Other labels become background.")
    ] = None,
    merge: Annotated[
        list[str] | None, Option(metavar="CLASS=A,B", help="Make one class of several labels. Can be repeated.")
    ] = None,
    keep_case: Annotated[
        bool | None, Option("--keep-case/--ignore-case", help="Whether a and A are two classes.")
    ] = None,
    looked_for: Annotated[
        list[str] | None, Option(metavar="A,B", help="Classes that came later, but that the earlier labels cover.")
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=HEADER",
            help="Which column is filename, onset, offset, duration, event_label or confidence: its header, or its "
            "number if there is no header. Can be repeated.",
        ),
    ] = None,
    label: Annotated[str | None, Option(metavar="CLASS", help="The class of the labels that have none.")] = None,
    samples: Annotated[bool, Option("--samples", help="These labels count time in samples.")] = False,
    tags: Annotated[bool, Option("--tags", help="Tables with no onset hold tags, whatever numbers they have.")] = False,
    point_seconds: Annotated[
        float | None, Option(min=0.001, max=60, help="A length for points, and for onsets that have no offset.")
    ] = None,
    channel: Annotated[int | None, Option(min=1, help="Use only this channel, counted from 1.")] = None,
    forget: Annotated[list[Path] | None, Option(help="Drop labels that were given before. Can be repeated.")] = None,
    edited: Annotated[
        bool, Option("--edited", help="Files that kept their names are the same recordings, edited or encoded anew.")
    ] = False,
    seed: Annotated[int | None, Option(min=0)] = None,
) -> None:
    """Write a data.yaml for your own recordings and labels, or bring one up to date."""
    from pmam_plugin.corpus.data_file import read_options
    from pmam_plugin.labels.formats import Layout
    from pmam_plugin.prepare.init import initialise

    merged: dict[str, list[str]] = {}
    for name, listed in _assignments("--merge", merge):
        merged.setdefault(name, []).extend(_names([listed]))
    columns = read_options({"columns": dict(_assignments("--column", column))}, "pmam init").columns
    data = initialise(
        folder,
        labels or [],
        out,
        layout=Layout(columns, tags, label, samples),
        channel=channel,
        forget=forget or [],
        edited=edited,
        validation=validation,
        test=test,
        group=group,
        seed=seed,
        point_seconds=point_seconds,
        only_classes=_names(classes) if classes else None,
        merge_classes=merged,
        keep_case=keep_case,
        looked_for=_names(looked_for or []),
    )
    _summarise(data)


def suggest(
    run: Annotated[Path, Argument(help="A run, even one that had no labels.")],
    folder: Annotated[Path, Argument(help="Recordings, at any depth.")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    like: Annotated[Path | None, Option(help="An example sound, or a folder of them, to find more of.")] = None,
    minutes: Annotated[float, Option(help="Of audio to suggest.")] = 10,
    seconds: Annotated[float | None, Option(help="The longest stretch; by default 3, or more for long frames.")] = None,
    search_hours: Annotated[float, Option(help="Of more audio than this, an even sample is searched.")] = 10,
    channel: Annotated[int | None, Option(min=1, help="Use only this channel; by default as in the run.")] = None,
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
        like=like,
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


def _names(lists: list[str]) -> list[str]:
    """Commas part them, or semicolons where a name has a comma."""
    return [name.strip() for listed in lists for name in listed.split(";" if ";" in listed else ",") if name.strip()]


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
