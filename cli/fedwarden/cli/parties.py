"""The commands that take part in a run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from fedwarden.cli.options import Device, KitPath, TaskSpec


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("stopped; run the same command to resume", file=sys.stderr)
        raise typer.Exit(130) from None


def coordinator(
    kit: KitPath,
    listen: Annotated[
        str | None, typer.Option(help="HOST:PORT to bind, if not the charter's port.")
    ] = None,
) -> None:
    """Coordinate a run until it is over. Run it again to resume.

    Example: fedwarden coordinator study/coordinator
    """
    import asyncio

    from fedwarden.common.kit import Kit
    from fedwarden.server.service import serve

    with _resumable():
        asyncio.run(serve(Kit.open(kit, "coordinator"), listen))


def client(
    kit: KitPath,
    task: TaskSpec,
    device: Device = "auto",
    wait: Annotated[
        float, typer.Option(min=0, help="Seconds to keep trying for the first contact.")
    ] = 60,
) -> None:
    """Train, check and vote until the run is over. Run it again to resume.

    Example: fedwarden client study/a --task task.py:make_task
    """
    from fedwarden.common.kit import Kit

    with _resumable():
        opened = Kit.open(kit, "client")
        name = opened.identity().name  # A wrong kit fails before torch is loaded.

        from fedwarden.client import loading, runner
        from fedwarden.client.learner import TorchLearner
        from fedwarden.client.training import pick_device

        learner = TorchLearner(loading.find(task), name, opened.charter, pick_device(device))
        runner.run(opened, learner, wait)
