"""What the reports in a certified entry add up to: votes, and pooled metrics."""

from collections import defaultdict
from dataclasses import dataclass

from fedwarden.common.limits import MAX_SAMPLES
from fedwarden.proto.v1 import ledger_pb2 as pb

LOSS_SCALE = 2**16  # A loss is masked as a whole number, in units of one over this.
OBJECTIONS = (pb.BACKDOOR, pb.RUINED)  # The audit votes that reject a model.


@dataclass(frozen=True)
class Metrics:
    """A model's quality on the cohort's data, pooled so that no member's own figure shows."""

    accuracy: float
    loss: float


def statements(entry: pb.Entry) -> list[pb.Statement]:
    return [pb.Statement.FromString(signed.body) for signed in entry.evidence]


def metrics(entry: pb.Entry) -> Metrics | None:
    """A round's metrics. The masks cancel only if the whole cohort reported in time."""
    # Under format 1, those whom screening left out had a share in the metrics too.
    summed = set(entry.round.cohort) - set(entry.round.left_out if entry.format > 1 else ())
    shares = [
        says.scan.masked_metrics
        for says in statements(entry)
        if says.signer in summed and len(says.scan.masked_metrics) == 3
    ]
    if not shares or len(shares) < len(summed):
        return None
    correct, examples, loss = (sum(column) % 2**64 for column in zip(*shares, strict=True))
    # Masks that do not cancel leave random 64-bit numbers.
    if correct > examples or not 0 < examples <= len(shares) * MAX_SAMPLES:
        return None
    return Metrics(correct / examples, loss / LOSS_SCALE / examples)


def claims(entry: pb.Entry) -> dict[str, int]:
    """The sample counts that came with a start or with declarations."""
    claiming = (s for s in statements(entry) if s.HasField("start") or s.HasField("declaration"))
    return {says.signer: says.samples for says in claiming if says.samples}


def offence_name(offence: "pb.Offence.ValueType") -> str:
    return pb.Offence.Name(offence).lower().replace("_", " ")


def votes(entry: pb.Entry) -> dict[str, list[str]]:
    """Who gave each verdict."""
    voters = defaultdict(list)
    for says in statements(entry):
        if says.HasField("scan") or says.HasField("audit"):
            voters[verdict_name(says.scan.verdict or says.audit.verdict)].append(says.signer)
    return dict(voters)


def objectors(entry: pb.Entry) -> tuple[str, ...]:
    """Who voted against the model in an audit."""
    return tuple(says.signer for says in statements(entry) if says.audit.verdict in OBJECTIONS)


def verdict_name(verdict: "pb.Verdict.ValueType") -> str:
    return pb.Verdict.Name(verdict).lower() if verdict in pb.Verdict.values() else "invalid"
