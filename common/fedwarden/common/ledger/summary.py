"""A ledger as plain data, for `status`, the metrics and the report."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fedwarden.common.ledger import metrics, wording
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.metrics import Pooled
from fedwarden.common.ledger.steps import Step
from fedwarden.proto.v1 import ledger_pb2 as pb


@dataclass(frozen=True)
class Record:
    """One ledger entry in its context.

    Attributes:
        step: The step that it ended or, for a sum, the step that its cohort came from.
        round: How many rounds were over once it was certified.
    """

    entry: pb.Entry
    step: Step
    round: int
    text: str
    metrics: Pooled

    @property
    def is_round(self) -> bool:
        """Whether it is the entry that gave a round of training its model."""
        return self.step is Step.ROUND and self.entry.HasField("round")


def replay(history: History, certificates: Iterable[bytes]) -> list[Record]:
    """Advance `history` through stored certificates, without checking their signatures."""
    records = []
    for serialised in certificates:
        step, certificate = history.purpose, pb.Certificate.FromString(serialised)
        entry = history.apply(certificate.entry)
        pooled = metrics.pooled(entry, certificate.endorsements)
        text = wording.describe(entry, step, history, pooled)
        records.append(Record(entry, step, history.round, text, pooled))
    return records


def latest_metrics(history: History, certificates: Sequence[bytes]) -> Pooled:
    """Those of the newest round that has any, among the rounds that no rollback has discarded."""
    for serialised in reversed(certificates):
        certificate = pb.Certificate.FromString(serialised)
        entry = pb.Entry.FromString(certificate.entry)
        if not entry.HasField("round"):
            continue
        number = pb.Statement.FromString(entry.evidence[0].body).round + 1
        pooled = metrics.pooled(entry, certificate.endorsements)
        if pooled.values and number in history.lineage.cohorts:
            return pooled
    return Pooled()


def status(history: History) -> dict[str, Any]:
    """What `fedwarden status --json` prints."""
    step = history.step
    return {
        "state": step.value if history.ended else "running" if history.height else "not_started",
        "step": step.value,
        "round": history.round,
        "rounds": history.charter.run.rounds,
        "model": history.model.digest.hex() if history.start else None,
        "model_round": history.model.round if history.start else None,
        "mode": "screened" if history.screened else "sealed",
        "charter_version": history.charter.version,
        "members": list(history.charter.roster),
        "defence": history.charter.defence.profile,
        "checks": history.start
        and wording.checks(history.charter, unauditable=history.unauditable),
        "audited": bool(history.start and history.model.round and history.model.audited),
        "caveat": wording.caveat(history, history.model) if step is Step.FINISHED else None,
        "set_aside": sorted({model.round for model in history.lineage.set_aside}),
        "suspects": history.suspects.ranked,
        "suspicion": {name: history.suspects.scores[name] for name in history.suspects.ranked},
        "convicted": history.members.convicted,
        "convictions": [
            {"member": c.member.name, "round": c.round, "cause": c.cause}
            for c in history.members.convictions
        ],
        "excused": list(history.charter.excused),
        "weights": history.members.weights,
        "warnings": wording.weight_warnings(history),
        "incidents": [
            {"round": i.round, "labels": list(i.labels), "outcome": i.outcome, "cause": i.cause}
            for i in history.incidents
        ],
        "halt_reason": wording.halt_reason(history),
        "ledger_height": history.height,
        "ledger_head": history.head.hex(),
    }
