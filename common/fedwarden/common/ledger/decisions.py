"""The one entry that a set of signed reports justifies.

The coordinator proposes what `justify` returns, and each client recomputes it before endorsing.
Majorities are of the whole roster, so silence is never clean and a minority decides nothing.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import amendments
from fedwarden.common.ledger.cohort import Cohort
from fedwarden.common.ledger.history import MAX_UNLEARNINGS, RECENT_MODELS, History, Step
from fedwarden.common.ledger.statements import Verified, parse, verify_all
from fedwarden.proto.v1 import ledger_pb2 as pb

FORMAT = 1
Value = TypeVar("Value", bound=Hashable)

REPORTS = {
    Step.KEY: "opened",
    Step.START: "start",
    Step.ROUND: "scan",
    Step.UNLEARN: "scan",
    Step.AUDIT: "audit",
    Step.CONFIRM: "audit",
    Step.REMEDY: "cuts",
}


@dataclass(frozen=True)
class Decision:
    """An entry, and whether it is `settled` so that further reports are not worth waiting for."""

    entry: pb.Entry
    settled: bool


def justify(history: History, evidence: Sequence[Verified]) -> Decision | None:
    """What the evidence decides; None while fewer than a majority have reported."""
    step = history.step
    reports = [s.says for s in evidence if s.kind == REPORTS[step]]
    if len(reports) < history.charter.quorum:
        return None
    if step is Step.KEY:
        outcome, settled = _key(history, reports)
    elif step is Step.START:
        outcome, settled = _start(history, reports)
    elif step is Step.REMEDY:
        outcome, settled = {"remedy": _remedy(history, reports)}, False
    elif step in (Step.AUDIT, Step.CONFIRM):
        outcome, settled = _audit(history, [report.audit for report in reports])
    else:
        outcome, settled = _round(history, evidence)
    if not outcome:
        return Decision(void(history, evidence, ()), settled=False)
    return Decision(_entry(history, evidence, **outcome), settled)


def void(history: History, evidence: Sequence[Verified], absent: Collection[str]) -> pb.Entry:
    """An entry that gives up this attempt, blaming the cohort if most could not read its sum."""
    cohort = sorted(s.signer for s in evidence if s.kind == "ready")
    unreadable = _unreadable(evidence)
    # Among a whole cohort's votes, a lone liar cannot turn suspicion on the others.
    spoiled = bool(cohort) and 2 * len(unreadable.intersection(cohort)) > len(cohort)
    outcome = pb.Void(
        absent=[] if spoiled else [name for name in history.charter.roster if name in absent],
        suspected=cohort if spoiled else [],
        rekey=bool(unreadable),
    )
    return _entry(history, evidence, void=outcome)


def amend(history: History, signed: pb.SignedCharter) -> pb.Entry:
    """An entry that puts the admin's next charter in force. It may take any step's place."""
    amendments.successor(signed, history.charter)
    return _entry(history, [], amendment=signed)


def check(history: History, serialised: bytes) -> None:
    """Refuse a proposed entry unless its own evidence justifies it."""
    entry = parse(pb.Entry, serialised)
    if entry.HasField("amendment") or history.ended:
        if entry != amend(history, entry.amendment):
            raise PeerError("the proposed entry holds more than the new charter")
        return
    evidence = verify_all(entry.evidence, history)
    decision = justify(history, evidence)
    allowed = [decision.entry] if decision else []
    # Giving up changes no model, and the coordinator could stall anyway. An audit, though, is
    # never given up: asking again until the votes suit would be a way to forge a decision.
    if history.step in (Step.KEY, Step.ROUND, Step.UNLEARN):
        allowed.append(void(history, evidence, entry.void.absent))
    if entry not in allowed:
        raise PeerError("the proposed entry is not the one that its reports justify")


def _entry(history: History, evidence: Iterable[Verified], **outcome: Any) -> pb.Entry:
    ordered = sorted(evidence, key=lambda statement: (statement.kind, statement.signer))
    return pb.Entry(
        format=FORMAT,
        height=history.height,
        parent=history.head,
        evidence=[statement.signed for statement in ordered],
        **outcome,
    )


def _majority(history: History, votes: Iterable[Value]) -> Value | None:
    counts = Counter(votes).items()
    return next((value for value, count in counts if count >= history.charter.quorum), None)


def _unreadable(evidence: Iterable[Verified]) -> set[str]:
    return {s.signer for s in evidence if s.says.scan.verdict == pb.UNREADABLE}


def _key(history: History, reports: list[pb.Statement]) -> tuple[dict[str, Any], bool]:
    commitment = _majority(history, (report.opened.commitment for report in reports))
    return {"key": pb.Opened(commitment=commitment)} if commitment else {}, True


def _start(history: History, reports: list[pb.Statement]) -> tuple[dict[str, Any], bool]:
    start = _majority(history, (report.start.SerializeToString() for report in reports))
    # Not settled: a client that is still loading its data is worth the wait.
    return {"start": pb.Start.FromString(start)} if start else {}, False


def _round(history: History, evidence: Sequence[Verified]) -> tuple[dict[str, Any], bool]:
    ready = [statement for statement in evidence if statement.kind == "ready"]
    if not ready:
        return {}, False
    cohort, quorum = Cohort(ready, history), history.charter.quorum
    scans = [s.says.scan for s in evidence if s.says.scan.cohort == cohort.digest]
    model = _majority(history, (scan.model for scan in scans))
    kept = cohort.kept(evidence) if history.screened else cohort.members
    if not model or not kept:
        return {}, False
    votes = Counter(scan.verdict for scan in scans if scan.model == model)
    # The paper's threshold: only a majority of alarms starts an audit.
    lenient = history.charter.defence.profile == "paper"
    if votes[pb.RUINED] >= quorum:
        verdict = pb.RUINED
    elif votes[pb.CLEAN] >= quorum or (lenient and votes.total() - votes[pb.CLEAN] < quorum):
        verdict = pb.CLEAN
    else:
        verdict = pb.ALARM
    outcome = pb.RoundOutcome(
        cohort=cohort.members,
        model=model,
        verdict=verdict,
        rekey=bool(_unreadable(evidence)),
        left_out=[name for name in cohort.members if name not in kept],
    )
    return {"round": outcome}, votes[verdict] >= quorum


def _audit(history: History, audits: list[pb.Audit]) -> tuple[dict[str, Any], bool]:
    if history.step is Step.AUDIT:
        model = history.subject
    else:  # The digest of a splice is known only from the reports on it.
        model = (
            history.open_incident.unlearned or _majority(history, (a.model for a in audits)) or b""
        )
    audits = [audit for audit in audits if audit.model == model]
    verdict = _majority(history, (audit.verdict for audit in audits))
    settled = verdict is not None
    # A majority may reject the model, and differ only on whether it found a trigger.
    if not settled and _majority(history, (a.verdict in (pb.BACKDOOR, pb.RUINED) for a in audits)):
        verdict = pb.RUINED
    agreeing = [audit for audit in audits if audit.verdict == verdict]
    named = Counter(label for audit in agreeing for label in set(audit.labels))
    skipped = Counter(label for audit in agreeing for label in set(audit.unexamined))
    # A label needs most of the accusers behind it; failing that, the most named stands.
    enough = min(len(agreeing) // 2 + 1, max(named.values(), default=0))
    outcome = pb.Audit(
        model=model,
        verdict=verdict or pb.INCONCLUSIVE,
        labels=sorted((n for n in named if named[n] >= enough), key=lambda n: (-named[n], n)),
        unexamined=sorted(label for label in skipped if 2 * skipped[label] > len(agreeing)),
    )
    return {"audit": outcome}, settled


def _remedy(history: History, reports: list[pb.Statement]) -> pb.Remedy:
    """The splice that keeps most training and that a majority accepts."""
    assert history.start
    incident, bases = history.open_incident, {mark.round for mark in history.references}
    accepted = Counter(
        option for report in reports for option in {(s.base, s.cut) for s in report.cuts.accepted}
    )
    # After a failed splice, only deeper ones remain.
    ceiling = min(((s.base, s.cut) for s in incident.failed_splices), default=(incident.round, 0))
    options = [
        (base, cut)
        for (base, cut), count in accepted.items()
        if count >= history.charter.quorum and base in bases
        if cut < history.start.layers and (base, cut) < ceiling
    ]
    base, cut = max(options, default=(0, 0))
    lost = sum(base < number < incident.round for number in history.cohorts)
    costly = sum(report.cuts.costly for report in reports) >= history.charter.quorum
    # Attackers take part in unlearning, so a splice is the safer repair wherever it is cheap.
    unlearn = (
        history.charter.defence.profile == "default"
        and (base == 0 or (lost >= RECENT_MODELS and costly))
        and not incident.splice
        and incident.unlearnings < MAX_UNLEARNINGS
    )
    return pb.Remedy(splice=pb.Splice(base=base, cut=cut) if options else None, unlearn=unlearn)
