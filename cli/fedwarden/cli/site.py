"""The commands that get a site ready to take part."""

import json
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from fedwarden.cli.options import AsJson, Device, DialAt, ImagesPath, KitPath, TaskSpec
from fedwarden.cli.parties import dial_at, task_source


def new(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", file_okay=False, help="Where to write task.py.")
    ] = Path(),
) -> None:
    """Write a working task.py, to fill with your own model and data.

    Example: fedwarden new my-study
    """
    from fedwarden.common.errors import SetupError

    path = folder / "task.py"
    if path.exists():
        raise SetupError(f"{path} exists already; choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    path.write_bytes((resources.files(__package__) / "task.py.template").read_bytes())
    print(f"Wrote {path}. Try it with: fedwarden simulate --task {path}:make_task")


def request(
    kit: Annotated[Path, typer.Argument(metavar="KIT", help="A new folder for this site's kit.")],
    name: Annotated[str, typer.Option(help="This site's name in the federation.")],
) -> None:
    """Make this site's keys, and a request for the admin. No private key leaves the site.

    Example: fedwarden request kit --name st-marys
    """
    from fedwarden.common.membership import joining

    made = joining.request(kit, name)
    print(
        f"Send {kit / joining.REQUEST} to the admin, and read them this fingerprint: "
        f"{made.fingerprint}\nThen run: fedwarden apply {kit} bulletin.toml"
    )


def apply(
    kit: KitPath,
    bulletin: Annotated[
        Path, typer.Argument(metavar="BULLETIN", dir_okay=False, help="The admin's bulletin.toml.")
    ],
) -> None:
    """Install the admin's newest charter and certificate in a kit, even while it is running.

    Example: fedwarden apply kit bulletin.toml
    """
    from fedwarden.cli.admin import exposure
    from fedwarden.common.membership import joining
    from fedwarden.common.membership.bulletin import Bulletin

    received = Bulletin.read(bulletin)
    joining.install(kit, received)
    print(
        f"Installed version {len(received.versions)} of the charter. The admin's fingerprint is "
        f"{joining.short_fingerprint(received.admin_key)}; check it with them the first time.\n"
        f"{exposure(received.charters[-1])}"
    )


def doctor(
    kit: KitPath,
    task: TaskSpec = None,
    images: ImagesPath = None,
    device: Device = "auto",
    address: DialAt = None,
    as_json: AsJson = False,
) -> None:
    """Check a kit, the way to the coordinator, the device and a task. Exits 1 if a check fails.

    Example: fedwarden doctor study/a --task task.py:make_task
    """
    from fedwarden.client.tools.doctor import Check, Doctor, check
    from fedwarden.common.errors import FedwardenError
    from fedwarden.common.membership.kit import Kit

    opened, checks = Kit.open(kit, "client", "coordinator"), []
    examiner = Doctor(opened, dial_at(address, opened) or opened.charter.coordinator)

    def report(result: Check) -> None:
        checks.append(result)
        if not as_json:
            print(f"{result.result:8}{result.name}: {result.text}", flush=True)

    for result in examiner.checks():
        report(result)
    if opened.manifest.role == "client":
        from fedwarden.client.tools import dry_run

        report(check("device", lambda: dry_run.device(device)))
        if task or images:
            layout = examiner.description.layout
            where = device if checks[-1].result == "ok" else "cpu"
            try:
                results = dry_run.task(opened, task_source(opened, task, images), where, layout)
            except FedwardenError as error:
                results = [Check("task", "failed", str(error))]
            for result in results:
                report(result)
    if as_json:
        print(json.dumps({"checks": [asdict(result) for result in checks]}))
    raise typer.Exit(any(result.result == "failed" for result in checks))
