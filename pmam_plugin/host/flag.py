"""The `--pmam` flag of the stock recipe. Without it, the recipe is left exactly as it is."""

import argparse
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from pmam_plugin.console import reporting


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False)
    add = parser.add_argument_group("pmam_plugin").add_argument
    add("--pmam", nargs="?", const="pmam", metavar="PRESET", help="pretrain PMAM and train it in place of the CRNN")
    add("--pmam_from", type=Path, metavar="RUN", help="start from this run's pretraining instead")
    add("--pmam_set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="change PMAM's settings")
    return parser


def with_pmam_flag(prepare_run: Any) -> Callable[..., Any]:
    """Wrap the recipe's `prepare_run`. With the flag, it swaps PMAM's parts into the recipe's module."""

    @functools.wraps(prepare_run)
    def prepare(argv: Sequence[str] | None = None) -> Any:
        parser = _parser()
        ours, theirs = parser.parse_known_args(sys.argv[1:] if argv is None else argv)
        if {"-h", "--help"} & set(theirs):
            print(parser.format_help())
        if not (ours.pmam or ours.pmam_from):
            if ours.pmam_set:
                parser.error("--pmam_set needs --pmam")
            return prepare_run(theirs)

        from pmam_plugin.host.takeover import take_over

        recipe = prepare_run.__globals__
        with mock.patch.dict(recipe, resample_data_generate_durations=lambda *_: None):  # no 16 kHz copy is needed
            stock_config, arguments, test_state, evaluation = prepare_run(theirs)
        overrides = [*ours.pmam_set, *([f"start_from={ours.pmam_from}"] if ours.pmam_from else [])]
        with reporting():
            take_over(recipe, stock_config, arguments, ours.pmam or "pmam", overrides)
        return stock_config, arguments, test_state, evaluation

    return prepare
