"""The `pmam` command."""

import typer

from pmam_plugin.commands import detect, prepare, score, train
from pmam_plugin.console import reporting
from pmam_plugin.kernels.allocator import reuse_freed_memory

app = typer.Typer(
    help="Sound event detection from much unlabelled audio and few labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (*prepare.COMMANDS, *train.COMMANDS, *detect.COMMANDS, *score.COMMANDS):
    app.command()(command)


def main() -> None:
    """The program's entry point."""
    reuse_freed_memory()
    with reporting():
        app()
