"""The admin's commands."""

from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedwarden.cli import options
from fedwarden.common.errors import SetupError

if TYPE_CHECKING:
    from fedwarden.common.config.charter import Charter

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder for the charter and kits.")]


def init(
    folder: Folder,
    clients: Annotated[str, typer.Option(help="The clients' names, separated by commas.")] = "",
    host: Annotated[str, typer.Option(help="The name or address that clients dial.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="The coordinator's port.")] = 8470,
    rounds: options.Rounds = 30,
    cohort: options.Cohort = 0,
    defence: options.Profile = "default",
    screen: options.Screen = "off",
    model: options.Model = "",
    labels: options.Labels = "",
    weights: options.Weights = None,
    request: Annotated[
        list[Path] | None,
        typer.Option(help="The request.toml of a site that made its own keys; may be repeated."),
    ] = None,
    settings: options.Settings = None,
    keep: Annotated[
        bool, typer.Option("--keep", help="Succeed, changing nothing, if DIR has a federation.")
    ] = False,
) -> None:
    """Write a signed charter, and one kit for each party.

    Example: fedwarden init study --clients a,b,c --host fl.example.org --set training.epochs=2
    """
    from fedwarden.common.config import documents
    from fedwarden.common.membership import founding
    from fedwarden.common.membership.joining import Request, short_fingerprint
    from fedwarden.common.membership.kit import BULLETIN

    if keep and (folder / "admin" / BULLETIN).exists():
        print(f"{folder} already holds a federation; nothing was changed")
        return
    tables = options.charter_tables(
        rounds,
        cohort,
        defence,
        screen,
        model,
        documents.split(labels),
        settings,
        coordinator={"host": host, "port": port},
    )
    names, requests = (
        documents.split(clients),
        [documents.read(path, Request) for path in request or ()],
    )
    if not (names or requests):
        raise SetupError("name the clients with --clients a,b,c, or give each one's --request")
    charter = founding.found(folder, names, tables, requests, options.read_weights(weights))
    source = "--images FOLDER" if charter.images.model else "--task task.py:make_task"
    print(
        f"Wrote the charter in {folder}, with kits for {', '.join(['coordinator', *names])}. Move "
        f"each to its party alone, and keep {folder / 'admin'} offline.\n"
        f"  on {charter.coordinator.host}: fedwarden coordinator KIT\n"
        f"  at each site: fedwarden client KIT {source}"
    )
    for asked in requests:
        print(
            f"Send {folder / BULLETIN} to {asked.name}, whose fingerprint is {asked.fingerprint}."
        )
    print(
        f"The admin's fingerprint is {short_fingerprint(charter.admin_key)}.\n{exposure(charter)}"
    )


def exposure(charter: Charter) -> str:
    """Who learns what under a charter."""
    screening, run = charter.screening, charter.run
    lines = [
        "The coordinator learns who took part, sample counts, the rough size of each update, "
        "votes, accused labels and pooled metrics.",
        "Clients also learn each round's sum. That hides an update unless its site has most of the "
        "weight; `fedwarden status` warns of that.",
    ]
    if screening.rule != "off":
        when = "" if screening.when == "always" else " once an audit has confirmed a backdoor"
        lines.append(
            f"Screening is on{when}: every client sees a sample of every update, up to "
            f"{screening.budget:.1%} of its values."
        )
        if (run.cohort or len(charter.members)) == run.min_cohort:
            lines.append("With a cohort no larger than run.min_cohort, no update can be left out.")
    if screening.rule != "off" or run.cohort or not run.waits:
        lines.append(
            "Screening, run.cohort and skipped absences each let cohorts differ, and the "
            "difference of two sums can then show a site's update."
        )
    if not run.waits:
        lines.append(
            "With absences skipped, a coordinator and two clients can also read any update, and a "
            "coordinator and one client can split the ledger."
        )
    return "\n".join(lines)


def sign(folder: Folder, settings: options.Settings = None) -> None:
    """Sign the edited DIR/federation.toml as a new charter, before, during or after the run.

    Example: fedwarden sign study --set run.rounds=50
    """
    from fedwarden.common.config import documents
    from fedwarden.common.membership.governing import Admin

    admin = Admin(folder)
    for assignment in settings or ():
        documents.assign(admin.draft, assignment)
    changes = admin.sign()
    _announce(folder, admin.kit.charter, changes)


def admit(
    folder: Folder,
    request: Annotated[
        Path, typer.Argument(metavar="REQUEST", dir_okay=False, help="The site's request.toml.")
    ],
    replace: Annotated[
        bool, typer.Option("--replace", help="Give new keys to a member of the same name.")
    ] = False,
) -> None:
    """Add a site that made its own keys with `fedwarden request`.

    Example: fedwarden admit study request.toml
    """
    from fedwarden.common.config import documents
    from fedwarden.common.membership.governing import Admin
    from fedwarden.common.membership.joining import Request

    admin, asked = Admin(folder), documents.read(request, Request)
    if not replace and admin.kit.charter.roster.get(asked.name, asked.member) != asked.member:
        raise SetupError(f"{asked.name} is a member already; if it lost its kit, add --replace")
    changes = admin.admit(asked)
    print(f"Check with {asked.name} that its fingerprint is {asked.fingerprint}.")
    _announce(folder, admin.kit.charter, changes)


def remove(
    folder: Folder, name: Annotated[str, typer.Argument(help="The member to remove.")]
) -> None:
    """Take a member off the roster. It is cut off, and the group secret changes.

    Example: fedwarden remove study e
    """
    from fedwarden.common.membership.governing import Admin

    admin = Admin(folder)
    changes = admin.remove(name)
    _announce(folder, admin.kit.charter, changes)


def excuse(
    folder: Folder,
    names: Annotated[list[str], typer.Argument(help="The members that the run should not await.")],
    undo: Annotated[bool, typer.Option("--undo", help="Have them take part again.")] = False,
) -> None:
    """Let the run go on without absent members. Ask them first: a coordinator can fake an absence.

    Example: fedwarden excuse study c
    """
    from fedwarden.common.membership.governing import Admin

    admin = Admin(folder)
    changes = admin.excuse(names, excused=not undo)
    _announce(folder, admin.kit.charter, changes)
    if changes:
        print(f"The sums just before and after this show roughly the update of {', '.join(names)}.")


def vouch(
    folder: Folder,
    name: Annotated[str, typer.Argument(help="The member whose data you have checked.")],
    samples: Annotated[int, typer.Argument(min=1, help="How many of its examples count.")],
) -> None:
    """Set a member's weight in the average. An outsized claim waits for this.

    Example: fedwarden vouch study c 250000
    """
    from fedwarden.common.membership.governing import Admin

    admin = Admin(folder)
    changes = admin.vouch(name, samples)
    _announce(folder, admin.kit.charter, changes)
    print("A site with most of the weight is visible in every sum.")


def renew(
    folder: Folder,
    days: Annotated[int, typer.Option(min=1, max=3650, help="How long they last.")] = 1095,
) -> None:
    """Issue every party a new certificate for the key that it has.

    Example: fedwarden renew study
    """
    from fedwarden.common.membership.governing import Admin

    Admin(folder).renew(timedelta(days=days))
    print(f"Renewed every certificate.\n{_delivery(folder, 'each party')}")


def _announce(folder: Path, charter: Charter, changes: list[str]) -> None:
    if not changes:
        print(f"The charter is unchanged, at version {charter.version}.")
        return
    print(f"Signed version {charter.version} of the charter: {'; '.join(changes)}.")
    print(_delivery(folder, "the coordinator and any new member"))
    print("If the run has ended, every member needs it too, and all parties must start again.")
    if any(change.startswith(("screening.", "run.absences", "run.cohort")) for change in changes):
        print(exposure(charter))


def _delivery(folder: Path, to: str) -> str:
    return (
        f"Send {folder / 'bulletin.toml'} to {to}, to install with `fedwarden apply KIT "
        f"bulletin.toml`. A running party needs no restart, and any kit still in {folder} has it."
    )
