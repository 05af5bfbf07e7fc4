"""A ledger in words and in plain data, for logs, `status` and the report."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fedwarden.common.ledger.cohort import MAX_SAMPLES
from fedwarden.common.ledger.history import History, Step
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb

LOSS_SCALE = 2**16


@dataclass(frozen=True)
class Metrics:
    """A model's quality on the cohort's data, pooled so that no member's own figure shows."""

    accuracy: float
    loss: float


@dataclass(frozen=True)
class Record:
    """One ledger entry in its context.

    Attributes:
        round: How many rounds were over once it was certified.
    """

    entry: pb.Entry
    step: Step
    round: int
    text: str


def replay(history: History, certificates: Iterable[bytes]) -> list[Record]:
    """Advance `history` through stored certificates, without checking their signatures."""
    records = []
    for serialised in certificates:
        step = history.step
        entry = history.apply(pb.Certificate.FromString(serialised).entry)
        records.append(Record(entry, step, history.round, describe(entry, step, history)))
    return records


def statements(entry: pb.Entry) -> list[pb.Statement]:
    return [pb.Statement.FromString(signed.body) for signed in entry.evidence]


def metrics(entry: pb.Entry) -> Metrics | None:
    """A round's metrics. The masks cancel only if the whole cohort reported in time."""
    shares = [
        says.scan.masked_metrics
        for says in statements(entry)
        if says.signer in entry.round.cohort and len(says.scan.masked_metrics) == 3
    ]
    if not shares or len(shares) < len(entry.round.cohort):
        return None
    correct, examples, loss = (sum(column) % 2**64 for column in zip(*shares, strict=True))
    # Masks that do not cancel leave random 64-bit numbers.
    if not correct <= examples or not 0 < examples <= len(shares) * MAX_SAMPLES:
        return None
    return Metrics(correct / examples, loss / LOSS_SCALE / examples)


def votes(entry: pb.Entry) -> dict[str, list[str]]:
    """Who gave each verdict."""
    voters = defaultdict(list)
    for says in statements(entry):
        if says.HasField("scan") or says.HasField("audit"):
            voters[verdict_name(says.scan.verdict or says.audit.verdict)].append(says.signer)
    return dict(voters)


def verdict_name(verdict: "pb.Verdict.ValueType") -> str:
    return pb.Verdict.Name(verdict).lower() if verdict in pb.Verdict.values() else "invalid"


def status(history: History) -> dict[str, Any]:
    """What `fedwarden status --json` prints."""
    step = history.step
    return {
        "state": step.value if history.ended else "running" if history.height else "not_started",
        "step": step.value,
        "round": history.round,
        "rounds": history.charter.run.rounds,
        "model": history.model.digest.hex() if history.marks else None,
        "model_round": history.model.round if history.marks else None,
        "mode": "screened" if history.screened else "sealed",
        "charter_version": history.charter.version,
        "members": list(history.charter.roster),
        "defence": history.charter.defence.profile,
        "audited": bool(history.marks and history.model.round and history.model.audited),
        "suspects": history.tracing.suspects,
        "suspicion": {
            name: float(history.tracing.scores[name]) for name in history.tracing.suspects
        },
        "incidents": [
            {"round": i.round, "labels": list(i.labels), "outcome": i.outcome, "cause": i.cause}
            for i in history.incidents
        ],
        "halt_reason": history.halt_reason,
        "ledger_height": history.height,
        "ledger_head": history.head.hex(),
    }


def awaited(notice: wire.Waiting) -> str:
    state = "paused" if notice.paused else f"{notice.seconds_left} s left"
    return f"{notice.phase}: waiting for {', '.join(notice.members) or 'a majority'} ({state})"


def describe(entry: pb.Entry, step: Step, history: History) -> str:
    """One line on the entry that ended `step`, given the history just after it."""
    incident = history.incidents[-1] if history.incidents else None
    if not incident or not incident.outcome or entry.height not in incident.entries:
        return _event(entry, step, history)
    endings = {
        "cleared": "a false alarm",
        "repaired": "backdoor repaired",
        "rolled_back": f"rolled back to round {history.model.round}",
    }
    return f"{_event(entry, step, history)}; {endings[incident.outcome]}"


def _event(entry: pb.Entry, step: Step, history: History) -> str:
    tally = ", ".join(f"{len(names)} {verdict}" for verdict, names in votes(entry).items())
    match entry.WhichOneof("outcome"):
        case "key":
            return "group secret agreed"
        case "start":
            return f"starting model certified: {entry.start.values:,} values"
        case "round":
            number = f"round {history.round}/{history.charter.run.rounds}"
            title = "unlearning" if step is Step.UNLEARN else number
            quality = f", accuracy {pooled.accuracy:.1%}" if (pooled := metrics(entry)) else ""
            size, left_out = len(entry.round.cohort), len(entry.round.left_out)
            summed = f"{size - left_out} of {size}" if left_out else size
            scan = (
                "the defence is off"
                if history.charter.defence.profile == "off"
                else f"scan: {tally}"
            )
            return f"{title}: {summed} updates summed{quality}; {scan}"
        case "amendment":
            return f"charter version {history.charter.version}: {'; '.join(history.changes)}"
        case "audit":
            title = "audit of the repair" if step is Step.CONFIRM else "audit"
            labels = ", ".join(map(str, entry.audit.labels))
            on = f" on label {labels}" if entry.audit.verdict == pb.BACKDOOR else ""
            return f"{title}: {verdict_name(entry.audit.verdict)}{on} ({tally})"
        case "remedy" if entry.remedy.unlearn:
            return "remedy: unlearn the trigger, since a splice would lose too much training"
        case "remedy" if entry.remedy.splice.cut and history.start:
            kept = f"{entry.remedy.splice.cut} of {history.start.layers} layers"
            return f"splice: keep {kept}, take the rest from round {entry.remedy.splice.base}"
        case "remedy":
            return "splice: no majority accepts a cut"
    cause = history.failures[-1] if step is Step.ROUND else "no agreement"
    return f"{step.value} attempt given up: {cause}"
