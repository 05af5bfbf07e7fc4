"""The admin's commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder for the charter and kits.")]


def init(
    folder: Folder,
    clients: Annotated[str, typer.Option(help="The clients' names, separated by commas.")],
    host: Annotated[str, typer.Option(help="The name or address that clients dial.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The coordinator's port.")] = 8470,
    rounds: Annotated[int, typer.Option(help="How many rounds to train.")] = 30,
    cohort: Annotated[int, typer.Option(help="Clients invited to a round; 0 is all.")] = 0,
    defence: Annotated[str, typer.Option(help="default, paper or off.")] = "default",
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Any charter setting; may be repeated."),
    ] = None,
    keep: Annotated[
        bool, typer.Option("--keep", help="Succeed, changing nothing, if DIR has a federation.")
    ] = False,
) -> None:
    """Write a signed charter, and one kit for each party.

    Example: fedwarden init study --clients a,b,c --host fl.example.org --set training.epochs=2
    """
    from fedwarden.common import documents, founding
    from fedwarden.common.kit import SIGNATURE

    if keep and (folder / "admin" / SIGNATURE).exists():
        print(f"{folder} already holds a federation; nothing was changed")
        return
    tables: dict[str, Any] = {
        "coordinator": {"host": host, "port": port},
        "run": {"rounds": rounds, "cohort": cohort},
        "defence": {"profile": defence},
    }
    for assignment in settings or ():
        documents.assign(tables, assignment)
    names = [name.strip() for name in clients.split(",") if name.strip()]
    charter = founding.found(folder, names, tables)
    first = folder / charter.members[0].name
    print(
        f"Wrote the charter and {len(names) + 2} kits in {folder}. Give each party its own kit and "
        f"no other; keep {folder / 'admin'} offline.\n"
        f"  on {host}: fedwarden coordinator {folder / 'coordinator'}\n"
        f"  at each site: fedwarden client {first} --task task.py:make_task\n"
        "The coordinator will learn who took part, sample counts, votes, accused labels and pooled "
        "metrics.\nClients will also learn each round's sum. Nobody sees a single update."
    )


def sign(folder: Folder) -> None:
    """Sign an edited DIR/federation.toml and copy it into the kits, before the run starts.

    Example: fedwarden sign study
    """
    from fedwarden.common import founding

    print(f"Signed the charter and copied it into {len(founding.sign(folder))} kits.")
