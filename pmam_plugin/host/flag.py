"""The `--pmam` flag of the stock recipe. Without our flags, the recipe is left exactly as it is."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

from pmam_plugin.console import reporting
from pmam_plugin.errors import InputError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False)
    add = parser.add_argument_group("pmam_plugin").add_argument
    add("--pmam", nargs="?", const="pmam", metavar="PRESET", help="pretrain PMAM and train it in place of the CRNN")
    add("--pmam_from", type=Path, metavar="RUN", help="start from this run's pretraining instead")
    add("--pmam_set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="change PMAM's settings")
    add("--clean_lists", action="store_true", help="train the CRNN without the clips that --pmam leaves out")
    return parser


def with_pmam_flag(prepare_run: Any) -> Callable[..., Any]:
    """Wrap the recipe's `prepare_run`. With the flag, it swaps PMAM's parts into the recipe's module."""

    @functools.wraps(prepare_run)
    def prepare(argv: Sequence[str] | None = None) -> Any:
        parser = _parser()
        ours, theirs = parser.parse_known_args(sys.argv[1:] if argv is None else argv)
        if {"-h", "--help"} & set(theirs):
            print(parser.format_help())
        if ours.pmam or ours.pmam_from or _names_a_pmam_checkpoint(theirs):
            return _prepare_pmam(prepare_run, ours, theirs)
        if ours.pmam_set:
            parser.error("--pmam_set needs --pmam")
        return _prepare_on_clean_lists(prepare_run, theirs) if ours.clean_lists else prepare_run(theirs)

    return prepare


def _prepare_pmam(prepare_run: Any, ours: argparse.Namespace, theirs: Sequence[str]) -> Any:
    from pmam_plugin.host.takeover import take_over

    recipe = prepare_run.__globals__
    with mock.patch.dict(recipe, resample_data_generate_durations=lambda *_: None):  # no 16 kHz copy is needed
        stock_config, arguments, *rest = prepare_run(theirs)
    overrides = [*ours.pmam_set, f"start_from={ours.pmam_from}"] if ours.pmam_from else ours.pmam_set
    with reporting():
        take_over(recipe, stock_config, arguments, ours.pmam or "pmam", overrides)
    return stock_config, arguments, *rest


def _prepare_on_clean_lists(prepare_run: Any, theirs: Sequence[str]) -> Any:
    from pmam_plugin.host.takeover import clean_for_the_crnn

    stock_config, arguments, *rest = prepare_run(theirs)
    with reporting():
        clean_for_the_crnn(prepare_run.__globals__, stock_config, arguments)
    return stock_config, arguments, *rest


def _names_a_pmam_checkpoint(theirs: Sequence[str]) -> bool:
    """The recipe could only fail on such a checkpoint, so `--pmam` goes without saying."""
    parser = argparse.ArgumentParser(add_help=False)
    for use in ("resume", "test", "eval"):
        parser.add_argument(f"--{use}_from_checkpoint", dest="checkpoint")
    checkpoint = parser.parse_known_args(theirs)[0].checkpoint
    if checkpoint:
        from pmam_plugin.host.compat import checkpoint_settings

        with suppress(InputError):  # the recipe has its own way with such a file
            return "pmam" in checkpoint_settings(checkpoint)
    return False
