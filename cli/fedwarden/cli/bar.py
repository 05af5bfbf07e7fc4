"""A run's progress bar, for a terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fedwarden.common.ledger import wording
from fedwarden.common.ledger.history import History
from fedwarden.common.monitoring.monitor import Observer, Row
from fedwarden.proto.v1 import federation_pb2 as wire


class Bar(Observer):
    def __init__(self) -> None:
        self._progress = Progress(
            "round",
            MofNCompleteColumn(),
            BarColumn(20),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True, highlight=False, markup=False),
            transient=True,
            speed_estimate_period=24 * 3600,
            refresh_per_second=2,
        )
        self._task = self._progress.add_task("connecting", total=None)

    def certified(self, history: History, rounds: Sequence[Row]) -> None:
        self._progress.start()
        self._progress.update(self._task, completed=history.round, total=history.charter.run.rounds)

    def waiting(self, notice: wire.Waiting) -> None:
        self._progress.update(self._task, description=wording.awaited(notice))

    def close(self) -> None:
        self._progress.stop()
