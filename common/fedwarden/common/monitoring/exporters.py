"""Metrics for TensorBoard and Prometheus."""

from collections.abc import Sequence
from pathlib import Path

from fedwarden.common.errors import SetupError
from fedwarden.common.ledger.history import History
from fedwarden.common.monitoring.monitor import Observer, Row
from fedwarden.proto.v1 import federation_pb2 as wire


def _figures(row: Row) -> dict[str, float]:
    figures = {
        "accuracy": row["accuracy"],
        "loss": row["loss"],
        "updates_summed": len(row["cohort"]) - len(row["left_out"]),
        "scan_alarm": int(row["scan"] != "clean"),
    }
    return {name: value for name, value in figures.items() if value is not None}


class TensorBoard(Observer):
    def __init__(self, folder: Path) -> None:
        from tensorboardX import SummaryWriter

        # Every start writes the whole run, and TensorBoard then drops what earlier starts wrote.
        self._writer = SummaryWriter(str(folder), purge_step=0)

    def certified(self, history: History, rounds: Sequence[Row]) -> None:
        for row in rounds:
            flags = {f"on_training_data/{name}": 1 for name in row["on_training_data"]}
            for name, value in (row["metrics"] | flags | _figures(row)).items():
                self._writer.add_scalar(name, value, row["round"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class Prometheus(Observer):
    """Serves gauges over plain HTTP at `HOST:PORT`, or on loopback given only a port."""

    def __init__(self, address: str) -> None:
        from prometheus_client import CollectorRegistry, Gauge, start_http_server

        registry = CollectorRegistry()
        self._gauges = {
            name: Gauge(f"fedwarden_{name}", text, registry=registry)
            for name, text in {
                "round": "Rounds that are over",
                "rounds": "Rounds in the charter",
                "accuracy": "Pooled accuracy of the last round's model",
                "loss": "Pooled loss of the last round's model",
                "updates_summed": "Updates in the last round's sum",
                "scan_alarm": "1 if the last round's scan had no clean majority",
                "incidents": "Incidents, false alarms included",
                "backdoors": "Incidents in which a majority found a backdoor",
                "members_awaited": "Members that the present phase lacks",
                "paused": "1 while the run cannot go on without absent members",
            }.items()
        }
        text, labels = "Each pooled metric of the last round's model", ["name", "training_data"]
        self._metrics = Gauge("fedwarden_metric", text, labels, registry=registry)
        host, _, port = address.rpartition(":")
        if not port.isdecimal():
            raise SetupError(f"{address!r} is no address for metrics; give PORT or HOST:PORT")
        try:
            self._server, _ = start_http_server(
                int(port), host.strip("[]") or "127.0.0.1", registry
            )
        except (OSError, OverflowError) as error:
            raise SetupError(
                f"cannot serve metrics at {address}: {error}. Give a free PORT."
            ) from None

    def certified(self, history: History, rounds: Sequence[Row]) -> None:
        self._set(
            round=history.round,
            rounds=history.charter.run.rounds,
            incidents=len(history.incidents),
            backdoors=sum(bool(incident.labels) for incident in history.incidents),
            **(_figures(rounds[-1]) if rounds else {}),
        )
        for row in [row for row in rounds if row["metrics"]][-1:]:
            self._metrics.clear()
            for name, value in row["metrics"].items():
                self._metrics.labels(name, str(name in row["on_training_data"]).lower()).set(value)

    def waiting(self, notice: wire.Waiting) -> None:
        self._set(members_awaited=len(notice.members), paused=notice.paused)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _set(self, **values: float) -> None:
        for name, value in values.items():
            self._gauges[name].set(value)
