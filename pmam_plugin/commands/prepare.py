"""Commands that make and check a corpus."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pmam_plugin.commands.options import Data, NewFolder, Seed


def init(
    folder: Annotated[Path, Argument(help="Recordings, at any depth. Those with no labels become unlabelled audio.")],
    out: Annotated[Path, Option(help="A new folder, for data.yaml and its tables.")],
    labels: Annotated[list[Path] | None, Argument(help="Tables, Audacity or Raven files, or folders of them.")] = None,
    validation: Annotated[float, Option(help="Share of the recordings with timed labels.")] = 0.15,
    test: Annotated[float, Option(help="Likewise.")] = 0.15,
    group: Annotated[str | None, Option(help="A regular expression. Paths with the same match stay together.")] = None,
    seed: Seed = 0,
) -> None:
    """Write a data.yaml for your own recordings and labels, split by recording."""
    from pmam_plugin.corpus.initialising import initialise

    _summarise(initialise(folder, labels or [], out, validation=validation, test=test, group=group, seed=seed))


def synthesize(
    sound_bank: Annotated[Path, Argument(help="Holds a folder of isolated sounds for each class.")],
    out: NewFolder,
    clips: Annotated[int, Option(min=1, help="For training. Validation and test get a fifth as many each.")] = 500,
    seconds: Annotated[float, Option(min=1, max=600, help="Length of a clip.")] = 10,
    rate: Annotated[int, Option(min=8000, max=192_000, help="Sample rate.")] = 32_000,
    backgrounds: Annotated[Path | None, Option(help="Recordings to use in place of noise.")] = None,
    seed: Seed = 0,
) -> None:
    """Mix strongly labelled soundscapes from isolated sounds."""
    from pmam_plugin.corpus import sound_bank as mixer

    _summarise(
        mixer.synthesize(sound_bank, out, clips=clips, seconds=seconds, rate=rate, backgrounds=backgrounds, seed=seed)
    )


def _summarise(data: Path) -> None:
    from pmam_plugin.corpus.reading import load_corpus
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
    from pmam_plugin.corpus.download import download_desed

    if missing := download_desed(out, jobs):
        print(f"{len(missing)} clips could not be had; they are listed in {out / 'missing.tsv'}.")
    print(f"Train with --data {out / 'data.yaml'}")


COMMANDS = (init, synthesize, check, download)
