"""The one entry that a set of signed reports justifies.

The coordinator proposes what `justify` returns, and each client recomputes it before endorsing.
Majorities are of the whole roster, so silence is never clean and a minority decides nothing.
"""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import amendments, rules
from fedwarden.common.ledger.cohort import Cohort
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.incidents import MAX_UNLEARNINGS
from fedwarden.common.ledger.retention import RECENT_MODELS
from fedwarden.common.ledger.rules import Rules
from fedwarden.common.ledger.statements import Verified, parse, verify_all
from fedwarden.common.ledger.steps import Step
from fedwarden.common.ledger.tallies import OBJECTIONS
from fedwarden.common.protocol import phases
from fedwarden.proto.v1 import ledger_pb2 as pb

Value = TypeVar("Value", bound=Hashable)


@dataclass(frozen=True)
class Decision:
    """An entry, and whether it is `settled` so that further reports are not worth waiting for."""

    entry: pb.Entry
    settled: bool


def justify(
    history: History, evidence: Sequence[Verified], under: Rules = rules.CURRENT
) -> Decision | None:
    """What the evidence decides; None while it takes more reports to decide anything."""
    step, kind = history.step, phases.report_kind(history)
    reports = [statement.says for statement in evidence if statement.kind == kind]
    if len(reports) < history.charter.quorum:
        return None
    if step is Step.KEY:
        outcome, settled = _key(history, reports)
    elif step is Step.START:
        outcome, settled = _start(history, reports)
    elif step is Step.REMEDY:
        outcome, settled = {"remedy": _remedy(history, reports)}, False
    elif step in (Step.AUDIT, Step.CONFIRM):
        audit, settled = _audit(history, [report.audit for report in reports], under)
        if audit is None:
            return None
        outcome = {"audit": audit}
    else:
        outcome, settled = _round(history, evidence)
    if not outcome:
        return Decision(void(history, evidence, (), under), settled=False)
    return Decision(_entry(history, evidence, under, **outcome), settled)


def void(
    history: History,
    evidence: Sequence[Verified],
    absent: Collection[str],
    under: Rules = rules.CURRENT,
) -> pb.Entry:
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
    return _entry(history, evidence, under, void=outcome)


def amend(history: History, signed: pb.SignedCharter, under: Rules = rules.CURRENT) -> pb.Entry:
    """An entry that puts the admin's next charter in force. It may take any step's place."""
    amendments.successor(signed, history.charter)
    return _entry(history, [], under, amendment=signed)


def check(history: History, serialised: bytes) -> None:
    """Refuse a proposed entry unless its own evidence justifies it."""
    entry = parse(pb.Entry, serialised)
    under = rules.following(history.rules, entry.format)
    if entry.HasField("amendment") or history.ended:
        if entry != amend(history, entry.amendment, under):
            raise PeerError("the proposed entry holds more than the new charter")
        return
    evidence = verify_all(entry.evidence, history)
    # An entry that was proposed before an upgrade may still be certified, since some members have
    # endorsed it and can endorse no other. The coordinator cannot choose old rules for a new one.
    if under is not rules.CURRENT and any(s.says.rules > under.version for s in evidence):
        raise PeerError("the proposed entry names older rules than its reports were signed under")
    decision = justify(history, evidence, under)
    allowed = [decision.entry] if decision else []
    # Giving up changes no model, and the coordinator could stall anyway. An audit, though, is
    # never given up: asking again until the votes suit would be a way to forge a decision.
    if history.step in (Step.KEY, Step.ROUND, Step.UNLEARN):
        allowed.append(void(history, evidence, entry.void.absent, under))
    if entry not in allowed:
        raise PeerError("the proposed entry is not the one that its reports justify")


def _entry(
    history: History, evidence: Iterable[Verified], under: Rules, **outcome: Any
) -> pb.Entry:
    ordered = sorted(evidence, key=lambda statement: (statement.kind, statement.signer))
    return pb.Entry(
        format=under.version,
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
    lenient = history.charter.defence.policy.alarm_needs_majority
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


def _audit(history: History, reports: list[pb.Audit], under: Rules) -> tuple[pb.Audit | None, bool]:
    if history.step is Step.AUDIT:
        model = history.subject
    else:  # The digest of a splice is known only from the reports on it.
        named_model = _majority(history, (report.model for report in reports))
        model = history.open_incident.unlearned or named_model or b""
    audits = [report for report in reports if report.model == model]
    verdict = _majority(history, (audit.verdict for audit in audits))
    settled, members = verdict is not None, len(history.charter.members)
    against = sum(audit.verdict in OBJECTIONS for audit in audits)
    if not settled and against >= history.charter.quorum:
        verdict = pb.RUINED  # A majority rejects it, and differs only on whether it has a trigger.
    elif not settled and under.keeps_undecided_models:
        if 2 * against >= members:
            verdict = pb.DISPUTED
        elif not history.incident and 2 * (against + members - len(reports)) >= members:
            # An inconclusive audit would keep this model, so the coordinator must not be able to
            # bring one about by leaving out the reports that reject it.
            return None, False
    agreeing = [audit for audit in audits if audit.verdict == verdict]
    named = Counter(label for audit in agreeing for label in set(audit.labels))
    skipped = Counter(label for audit in agreeing for label in set(audit.unexamined))
    # A label counts if most of the accusers name it. If none does, those named most often count.
    enough = min(len(agreeing) // 2 + 1, max(named.values(), default=0))
    outcome = pb.Audit(
        model=model,
        verdict=verdict or pb.INCONCLUSIVE,
        labels=sorted((n for n in named if named[n] >= enough), key=lambda n: (-named[n], n)),
        unexamined=sorted(label for label in skipped if 2 * skipped[label] > len(agreeing)),
    )
    return outcome, settled


def _remedy(history: History, reports: list[pb.Statement]) -> pb.Remedy:
    """The splice that keeps most training and that a majority accepts."""
    incident, bases = history.open_incident, {model.round for model in history.references}
    accepted = Counter(
        option for report in reports for option in {(s.base, s.cut) for s in report.cuts.accepted}
    )
    # After a failed splice, only those that keep less of the suspect's training remain.
    ceiling = min(((s.base, s.cut) for s in incident.failed_splices), default=(incident.round, 0))
    options = [
        (base, cut)
        for (base, cut), count in accepted.items()
        if count >= history.charter.quorum and base in bases
        if cut < history.started.layers and (base, cut) < ceiling
    ]
    base, cut = max(options, default=(0, 0))
    lost = sum(base < number < incident.round for number in history.lineage.cohorts)
    costly = sum(report.cuts.costly for report in reports) >= history.charter.quorum
    # Attackers take part in unlearning, so a splice is the safer repair wherever it is cheap.
    unlearn = (
        history.charter.defence.policy.unlearns
        and (base == 0 or (lost >= RECENT_MODELS and costly))
        and not incident.splice
        and incident.unlearnings < MAX_UNLEARNINGS
    )
    return pb.Remedy(splice=pb.Splice(base=base, cut=cut) if options else None, unlearn=unlearn)
