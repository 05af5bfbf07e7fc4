"""The commands that read what a kit has stored. They work during a run and after it."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from fedwarden.cli.options import AsJson, ImagesPath, KitPath, TaskSpec
from fedwarden.cli.parties import task_source


def _file(name: str) -> Path:
    if name.endswith("/") or Path(name).is_dir():
        raise typer.BadParameter(f"{name} is a directory; add a file name")
    return Path(name)


Output = Annotated[Path, typer.Argument(metavar="FILE", parser=_file, help="The file to write.")]


def status(
    kit: KitPath,
    as_json: AsJson = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Show each change, until the run is over.")
    ] = False,
) -> None:
    """Show the round, whom the run is waiting for, its incidents and its suspects.

    Example: fedwarden status study/a --watch
    """
    from fedwarden.common.membership.kit import Kit
    from fedwarden.common.monitoring import status as statuses

    shown = ""
    for state in statuses.follow(Kit.open(kit, "client", "coordinator")):
        text = json.dumps(state) if as_json else statuses.in_words(state)
        if text != shown:
            if shown and sys.stdout.isatty() and not as_json:
                print("\x1b[H\x1b[2J", end="")
            print(shown := text, flush=True)
        if not watch or state["state"] in ("finished", "halted"):
            return
        time.sleep(1)


def health(kit: KitPath) -> None:
    """Exit 0 if the kit's party is running, in touch and not holding the run up, and 1 if not.

    Example: fedwarden health study/a
    """
    from fedwarden.common.monitoring import progress

    if (notice := progress.read(kit / "state")) is None:
        print("not running, or out of touch with the coordinator")
        raise typer.Exit(1)
    from fedwarden.common.membership.kit import Manifest

    hung = Manifest.read(kit).name in notice.hung
    print("running, but the others have waited for it in vain" if hung else "running")
    raise typer.Exit(hung)


def verify(kit: KitPath) -> None:
    """Check the ledger against the charter, and a client's models against the ledger, offline.

    Example: fedwarden verify study/a
    """
    from fedwarden.client.tools.verify import verify_kit
    from fedwarden.common.ledger import summary, wording
    from fedwarden.common.membership.kit import Kit

    history, models = verify_kit(Kit.open(kit, "client", "coordinator"))
    state = summary.status(history)["state"].replace("_", " ")
    print(
        f"verified: {history.height} ledger entries and {models} stored models, "
        f"up to round {history.round} ({state})\nhead: {history.head.hex()}"
    )
    for conviction in summary.status(history)["convictions"]:
        print(wording.conviction(**conviction))


def export(
    kit: KitPath,
    file: Output,
    round_number: Annotated[
        int | None,
        typer.Option("--round", help="The model of an earlier round, or one that was set aside."),
    ] = None,
    trained_only: Annotated[
        bool,
        typer.Option("--trained-only", help="Leave out frozen tensors, as for a peft adapter."),
    ] = False,
) -> None:
    """Write the certified model as safetensors, under its state_dict names and dtypes.

    A file named *.pt or *.pth is written for torch.load. It fails if the run has no trained model.

    Example: fedwarden export study/a model.safetensors
    """
    from fedwarden.common.membership.kit import Kit

    opened = Kit.open(kit, "client")

    from fedwarden.client.tools.export import export

    model = export(opened, file, round_number, trained_only=trained_only)
    print(f"wrote the certified model of round {model.round} to {file}")


def report(kit: KitPath, file: Output, task: TaskSpec = None, images: ImagesPath = None) -> None:
    """Write one self-contained HTML page on the run.

    It holds this site's own metrics, but none of its data. With --task or --images, it shows a few
    inputs with each recovered trigger on them.

    Example: fedwarden report study/a report.html
    """
    from fedwarden.client.tools.report import page
    from fedwarden.common.membership.kit import Kit

    opened, inputs = Kit.open(kit, "client", "coordinator"), None
    if task or images:
        from fedwarden.client.tools.report.inputs import shown_inputs

        inputs = shown_inputs(task_source(opened, task, images), opened.manifest.name)
    page.write(opened, file, inputs)
    print(f"wrote {file}")
