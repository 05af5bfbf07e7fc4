"""Follows a party's ledger, and passes each entry and each wait on to whoever is watching."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from fedwarden.common.errors import StorageError
from fedwarden.common.ledger import summary, tallies
from fedwarden.common.ledger.chain import Chain
from fedwarden.common.ledger.history import History
from fedwarden.common.monitoring import progress
from fedwarden.common.storage.files import write_private
from fedwarden.proto.v1 import federation_pb2 as wire

METRICS = "metrics.jsonl"
Row = dict[str, Any]


class Observer:
    """Something that displays a run. `waiting` may be called from another thread."""

    def certified(self, history: History, rounds: Sequence[Row]) -> None:
        """The ledger has grown by these rounds. The first call has all that were stored."""

    def waiting(self, notice: wire.Waiting) -> None:
        """The run is waiting for these members."""

    def close(self) -> None:
        """The party is stopping."""


class Monitor:
    """Keeps `progress.json` and `metrics.jsonl` in a state folder, and tells the observers."""

    def __init__(self, state: Path, chain: Chain, observers: Sequence[Observer]) -> None:
        self._state, self._chain, self._observers = state, chain, observers
        self._history = chain.origin()

    def __enter__(self) -> Self:
        # Written afresh from the ledger, so that a crash neither loses a line nor repeats one.
        write_private(self._state / METRICS, self._advance(), durable=False)
        return self

    def __exit__(self, *_: object) -> None:
        (self._state / progress.FILE).unlink(missing_ok=True)
        for observer in self._observers:
            observer.close()

    def follow(self) -> None:
        """Catch up with the ledger."""
        if self._history.height < len(self._chain.certificates) and (lines := self._advance()):
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            with os.fdopen(os.open(self._state / METRICS, flags, 0o600), "wb") as file:
                file.write(lines)

    def waiting(self, notice: wire.Waiting) -> None:
        try:
            progress.write(self._state, notice)
        except StorageError as error:  # The party's next real write reports it.
            logging.getLogger("fedwarden").debug("%s", error)
        for observer in self._observers:
            observer.waiting(notice)

    def _advance(self) -> bytes:
        records = summary.replay(self._history, self._chain.certificates[self._history.height :])
        rows = [_row(r) for r in records if r.is_round]
        for observer in self._observers:
            observer.certified(self._history, rows)
        return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _row(record: summary.Record) -> Row:
    outcome, pooled = record.entry.round, record.metrics
    return {
        "format": 1,
        "round": record.round,
        "accuracy": pooled.values.get("accuracy"),
        "loss": pooled.values.get("loss"),
        "metrics": pooled.values,
        "on_training_data": list(pooled.on_training_data),
        "cohort": list(outcome.cohort),
        "left_out": list(outcome.left_out),
        "scan": tallies.verdict_name(outcome.verdict),
    }
