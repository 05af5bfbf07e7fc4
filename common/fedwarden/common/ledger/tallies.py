"""What the reports in a certified entry add up to."""

from collections import defaultdict

from fedwarden.proto.v1 import ledger_pb2 as pb

OBJECTIONS = (pb.BACKDOOR, pb.RUINED)  # The audit votes that reject a model.


def statements(entry: pb.Entry) -> list[pb.Statement]:
    return [pb.Statement.FromString(signed.body) for signed in entry.evidence]


def claims(entry: pb.Entry) -> dict[str, int]:
    """The sample counts that came with a start or with declarations."""
    claiming = (s for s in statements(entry) if s.HasField("start") or s.HasField("declaration"))
    return {says.signer: says.samples for says in claiming if says.samples}


def offence_name(offence: pb.Offence.ValueType) -> str:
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


def verdict_name(verdict: pb.Verdict.ValueType) -> str:
    return pb.Verdict.Name(verdict).lower() if verdict in pb.Verdict.values() else "invalid"
