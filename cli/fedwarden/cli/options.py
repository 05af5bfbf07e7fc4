"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedwarden.common.config.policies import profile_names
from fedwarden.common.errors import SetupError

KitPath = Annotated[Path, typer.Argument(metavar="KIT", help="The folder of this party's kit.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Device = Annotated[str, typer.Option(help="cpu, cuda, cuda:N, or auto for CUDA when present.")]
TASK_HELP = "The function that returns a Task: task.py:make_task, or module:name."
TaskSpec = Annotated[str | None, typer.Option(help=TASK_HELP)]
ImagesPath = Annotated[
    Path | None, typer.Option(help="Instead of a task: this site's images, in one folder a label.")
]
DialAt = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Where to dial, if not at the charter's address."),
]

Rounds = Annotated[int, typer.Option(help="How many rounds to train.")]
Cohort = Annotated[int, typer.Option(help="Clients invited to a round; 0 is all.")]
Profile = Annotated[str, typer.Option(help=f"{profile_names()}.")]
Screen = Annotated[
    str,
    typer.Option(help="alignins or scope: clients then see a sample of each other's updates."),
]
Model = Annotated[
    str, typer.Option(help="With no task: a torchvision classifier, such as resnet18.")
]
Labels = Annotated[str, typer.Option(help="With --model: every label, separated by commas.")]
Weights = Annotated[
    Path | None, typer.Option(exists=True, dir_okay=False, help="A safetensors file to start from.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any charter setting; may be repeated."),
]


def read_weights(path: Path | None) -> bytes:
    """The content of --weights, checked before it is pinned in a charter."""
    import safetensors

    if not path:
        return b""
    try:
        safetensors.deserialize(content := path.read_bytes())
    except safetensors.SafetensorError:
        raise SetupError(
            f"{path} is not a safetensors file; write one with safetensors.torch.save_file"
        ) from None
    return content


def charter_tables(
    rounds: int,
    cohort: int,
    defence: str,
    screen: str,
    model: str,
    labels: list[str],
    assignments: list[str] | None,
    **more: Any,
) -> dict[str, Any]:
    """The charter's tables, from the options that `init` and `simulate` share."""
    from fedwarden.common.config import documents

    if model:
        from fedwarden.client.image_folder import check_model

        check_model(model)
    tables: dict[str, Any] = {
        "run": {"rounds": rounds, "cohort": cohort},
        "defence": {"profile": defence},
        "screening": {"rule": screen},
        "images": {"model": model, "labels": labels},
        **more,
    }
    for assignment in assignments or ():
        documents.assign(tables, assignment)
    return tables
