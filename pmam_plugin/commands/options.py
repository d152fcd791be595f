"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Data = Annotated[Path, Option(help="A YAML file with the baseline's data: block.")]
NewFolder = Annotated[Path, Argument(help="A new folder.")]
Seed = Annotated[int, Option(min=0)]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="For example pretrain.iterations=0.")]
