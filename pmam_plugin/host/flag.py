"""The `--pmam` flag of the stock recipe. Without our flags, the recipe is left exactly as it is."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pmam_plugin.console import reporting
from pmam_plugin.errors import InputError
from pmam_plugin.host.saved_run import SavedRun


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False)
    add = parser.add_argument_group("pmam_plugin").add_argument
    add("--pmam", nargs="?", const="", metavar="PRESET", help="pretrain PMAM and train it in place of the CRNN")
    add("--pmam_from", type=Path, metavar="RUN", help="start from this run's pretraining instead")
    add("--pmam_set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="change PMAM's settings")
    add("--clean_lists", action="store_true", help="train the CRNN without the clips that --pmam leaves out")
    return parser


def _stock_parser() -> argparse.ArgumentParser:
    """Some of the recipe's own flags, without their defaults, to see which of them were given."""
    parser = argparse.ArgumentParser(add_help=False)
    for name in ("conf_file", "log_dir", "resume_from_checkpoint", "test_from_checkpoint", "eval_from_checkpoint"):
        parser.add_argument(f"--{name}", type=Path)
    return parser


def with_pmam_flag(prepare_run: Any) -> Callable[..., Any]:
    """Wrap the recipe's `prepare_run`. With our flags, or a checkpoint that had them, it changes the recipe's parts."""

    @functools.wraps(prepare_run)
    def prepare(argv: Sequence[str] | None = None) -> Any:
        parser = _parser()
        flags, theirs = parser.parse_known_args(sys.argv[1:] if argv is None else argv)
        if {"-h", "--help"} & set(theirs):
            print(parser.format_help())
        _stock_parser().parse_known_args(theirs, flags)
        with reporting():
            saved = _saved_run(flags)
            has_pmam = flags.pmam is not None or bool(flags.pmam_from or (saved and saved.has_pmam))
            if flags.pmam_set and not has_pmam:
                parser.error("--pmam_set needs --pmam")
            if has_pmam or flags.clean_lists or (saved and saved.has_clean_lists):
                from pmam_plugin.host.takeover import take_over

                return take_over(prepare_run, theirs, flags, saved, has_pmam=has_pmam)
        return prepare_run(theirs)

    return prepare


def _saved_run(flags: argparse.Namespace) -> SavedRun | None:
    checkpoint = flags.eval_from_checkpoint or flags.test_from_checkpoint or flags.resume_from_checkpoint
    if not checkpoint:
        return None
    if flags.pmam is not None or flags.pmam_from or flags.clean_lists:
        return SavedRun.read(checkpoint)
    with suppress(InputError):  # the recipe has its own way with such a file
        return SavedRun.read(checkpoint)
    return None
