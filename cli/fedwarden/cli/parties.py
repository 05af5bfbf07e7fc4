"""The commands that take part in a run."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedwarden.cli import display
from fedwarden.cli.options import Device, DialAt, ImagesPath, KitPath, TaskSpec
from fedwarden.common.errors import SetupError

if TYPE_CHECKING:
    from fedwarden.client.training.loading import MakeTask
    from fedwarden.common.config.charter import Address
    from fedwarden.common.membership.kit import Kit
    from fedwarden.common.monitoring.monitor import Observer

TensorBoardPath = Annotated[
    Path | None, typer.Option(file_okay=False, help="A folder for TensorBoard's events.")
]
PrometheusAt = Annotated[
    str | None,
    typer.Option(metavar="[HOST:]PORT", help="Serve metrics there; on loopback without a HOST."),
]
LogFormat = Annotated[
    display.Format,
    typer.Option(envvar="FEDWARDEN_LOG", help="auto shows a progress bar on a terminal."),
]


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print("stopped; run the same command to resume", file=sys.stderr)
        raise typer.Exit(130) from None


def _observers(
    log: display.Format, tensorboard: Path | None, prometheus: str | None
) -> list[Observer]:
    from fedwarden.common.monitoring import exporters

    observers: list[Observer] = []
    if prometheus:
        observers.append(exporters.Prometheus(prometheus))
    if tensorboard:
        observers.append(exporters.TensorBoard(tensorboard))
    if log is display.Format.AUTO and sys.stderr.isatty():
        from fedwarden.cli.bar import Bar

        observers.append(Bar())
    return observers


def dial_at(text: str | None, kit: Kit) -> Address | None:
    """`HOST:PORT`, or a host alone for the charter's port."""
    from fedwarden.common.config import documents
    from fedwarden.common.config.charter import Address

    if not text:
        return None
    host, _, port = text.rpartition(":") if ":" in text.rpartition("]")[2] else (text, "", "")
    fields = {"host": host.strip("[]"), "port": port or kit.charter.coordinator.port}
    return documents.validate(fields, Address, "--address")


def task_source(kit: Kit, task: str | None, images: Path | None) -> MakeTask:
    if bool(task) == bool(images):
        raise SetupError("give either --task task.py:make_task or --images FOLDER")
    from fedwarden.client import image_folder
    from fedwarden.client.training import loading

    if images:
        return partial(image_folder.make_task, kit.charter.images, images)
    return loading.find(str(task))


def coordinator(
    kit: KitPath,
    listen: Annotated[
        str | None, typer.Option(help="HOST:PORT to bind, if not the charter's port.")
    ] = None,
    log: LogFormat = display.Format.AUTO,
    tensorboard: TensorBoardPath = None,
    prometheus: PrometheusAt = None,
) -> None:
    """Coordinate a run until it is over. Run it again to resume.

    Example: fedwarden coordinator study/coordinator
    """
    import asyncio

    from fedwarden.common.membership.kit import Kit
    from fedwarden.server.transport.service import serve

    display.use(log)
    with _resumable():
        opened = Kit.open(kit, "coordinator")
        asyncio.run(serve(opened, listen, _observers(log, tensorboard, prometheus)))


def client(
    kit: KitPath,
    task: TaskSpec = None,
    images: ImagesPath = None,
    device: Device = "auto",
    wait: Annotated[
        float, typer.Option(min=0, help="Seconds to keep trying for the first contact.")
    ] = 60,
    address: DialAt = None,
    log: LogFormat = display.Format.AUTO,
    tensorboard: TensorBoardPath = None,
    prometheus: PrometheusAt = None,
) -> None:
    """Train, check and vote until the run is over. Run it again to resume.

    Example: fedwarden client study/a --task task.py:make_task
    """
    from fedwarden.common.membership.kit import Kit

    display.use(log)
    with _resumable():
        opened = Kit.open(kit, "client")
        opened.identity()
        target = dial_at(address, opened)
        make_task = task_source(opened, task, images)  # A wrong kit fails before torch is loaded.

        from fedwarden.client.learner import TorchLearner
        from fedwarden.client.training.devices import pick_device
        from fedwarden.client.transport import runner

        learner = TorchLearner(make_task, opened, pick_device(device), rehearse=True)
        for line in learner.summary():
            logging.getLogger("fedwarden").info("%s", line)
        for line in learner.notes:
            logging.getLogger("fedwarden").warning("%s", line)
        runner.run(opened, learner, wait, target, _observers(log, tensorboard, prometheus))
