"""The commands that read what a kit has stored. They work during a run and after it."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedwarden.cli.options import AsJson, KitPath

Output = Annotated[Path, typer.Argument(metavar="FILE", help="The file to write.")]


def status(
    kit: KitPath,
    as_json: AsJson = False,
) -> None:
    """Show the state of the run, its incidents and its suspects.

    Example: fedwarden status study/a --json
    """
    from fedwarden.common.kit import Kit
    from fedwarden.common.ledger import summary

    state = summary.status(Kit.open(kit, "client", "coordinator").chain().history)
    if as_json:
        print(json.dumps(state))
        return
    print(f"{state['state'].replace('_', ' ')}: {state['round']} of {state['rounds']} rounds done")
    if state["halt_reason"]:
        print(state["halt_reason"])
    for incident in state["incidents"]:
        labels = ", ".join(map(str, incident["labels"]))
        found = f"backdoor on label {labels}" if labels else "no backdoor named"
        outcome = (incident["outcome"] or "open").replace("_", " ")
        print(f"incident in round {incident['round']}: {found}; {outcome}")
    if state["suspects"]:
        print(f"suspects, likeliest first: {', '.join(state['suspects'])}")


def verify(kit: KitPath) -> None:
    """Check the ledger against the charter, and a client's models against the ledger, offline.

    Example: fedwarden verify study/a
    """
    from fedwarden.client.verification import verify_kit
    from fedwarden.common.kit import Kit

    history, models = verify_kit(Kit.open(kit, "client", "coordinator"))
    print(
        f"verified: {history.height} ledger entries and {models} stored models, "
        f"up to round {history.round} ({history.step.value})\nhead: {history.head.hex()}"
    )


def export(kit: KitPath, file: Output) -> None:
    """Write the certified model as safetensors, under its state_dict names and dtypes.

    Example: fedwarden export study/a model.safetensors
    """
    from fedwarden.common.kit import Kit

    opened = Kit.open(kit, "client")

    from fedwarden.client.export import export

    print(f"wrote the certified model of round {export(opened, file).round} to {file}")


def report(kit: KitPath, file: Output) -> None:
    """Write one self-contained HTML page on the run.

    Example: fedwarden report study/a report.html
    """
    from fedwarden.client.report import page
    from fedwarden.common.kit import Kit

    page.write(Kit.open(kit, "client", "coordinator"), file)
    print(f"wrote {file}")
