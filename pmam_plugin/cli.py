"""The `pmam` command."""

from typing import Annotated

import typer

from pmam_plugin.commands import detect, prepare, score, train
from pmam_plugin.console import reporting
from pmam_plugin.kernels.allocator import reuse_freed_memory
from pmam_plugin.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (*prepare.COMMANDS, *train.COMMANDS, *detect.COMMANDS, *score.COMMANDS):
    app.command()(command)


@app.callback(invoke_without_command=True)
def program(version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False) -> None:
    """Sound event detection from much unlabelled audio and few labels."""
    if version:
        typer.echo(f"pmam_plugin {__version__}")
        raise typer.Exit


def main() -> None:
    """The program's entry point."""
    reuse_freed_memory()
    with reporting():
        app()
