"""The audit of a saved model."""

from pathlib import Path
from typing import Annotated

import typer

from fedwarden.cli.options import TASK_HELP, AsJson, Device

EXIT_CODES = {"clean": 0, "backdoor": 6, "inconclusive": 7, "ruined": 7}


def audit(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A state_dict, as safetensors.")],
    task: Annotated[str, typer.Option(help=TASK_HELP)],
    reference: Annotated[
        list[Path] | None,
        typer.Option(help="An earlier, trusted model of the same run. Repeat it, newest first."),
    ] = None,
    name: Annotated[str, typer.Option(help="The client name to pass to the task.")] = "a",
    defence: Annotated[str, typer.Option(help="default or paper.")] = "default",
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Look for a backdoor in a saved model. Exits 6 on finding one, and 7 if it cannot tell.

    Example: fedwarden audit new.safetensors --reference old.safetensors --task task.py:make_task
    """
    from fedwarden.client.tools import model_audit
    from fedwarden.client.training import loading
    from fedwarden.client.training.devices import pick_device
    from fedwarden.common.config import documents
    from fedwarden.common.config.settings import Defence

    settings = documents.validate({"profile": defence}, Defence, "--defence")
    finding = model_audit.audit(
        loading.find(task), name, model, reference or [], settings, pick_device(device)
    )
    if as_json:
        print(
            finding.model_dump_json(include={"verdict", "reason", "labels", "unexamined", "scores"})
        )
    else:
        print(": ".join(filter(None, [finding.verdict, finding.reason])))
        if finding.unexamined:
            print(f"labels dropped early as hopeless: {', '.join(map(str, finding.unexamined))}")
    raise typer.Exit(EXIT_CODES[finding.verdict])
