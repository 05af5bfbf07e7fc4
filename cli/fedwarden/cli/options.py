"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

KitPath = Annotated[Path, typer.Argument(metavar="KIT", help="The folder of this party's kit.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:N, or auto for CUDA when present.")]
TaskSpec = Annotated[
    str, typer.Option(help="The function that returns a Task: task.py:make_task, or module:name.")
]
