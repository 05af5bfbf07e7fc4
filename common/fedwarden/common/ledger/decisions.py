"""The one entry that a set of signed reports justifies.

The coordinator proposes what `justify` returns, and each client recomputes it before endorsing.
Majorities are of all the active members, so silence is never clean and a minority decides nothing.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from fedwarden.common.errors import PeerError
from fedwarden.common.ledger import amendments, declarations, rules
from fedwarden.common.ledger.history import History
from fedwarden.common.ledger.incidents import MAX_UNLEARNINGS
from fedwarden.common.ledger.retention import RECENT_MODELS
from fedwarden.common.ledger.statements import Verified, parse, verify_all
from fedwarden.common.ledger.steps import DECLARING, TRAINING, Step
from fedwarden.common.ledger.tallies import OBJECTIONS
from fedwarden.common.ledger.votes import Count, UndecidedError
from fedwarden.proto.v1 import ledger_pb2 as pb

Evidence = Sequence[Verified]
Outcome = tuple[dict[str, Any], bool]  # An entry's outcome, empty for a void one, and `settled`.


@dataclass(frozen=True)
class Decision:
    """An entry, and whether it is `settled` so that further reports are not worth waiting for."""

    entry: pb.Entry
    settled: bool


@dataclass(frozen=True)
class Decider:
    """How one step is decided, and the kinds of statement that are evidence in it."""

    decide: Callable[[History, Evidence], Outcome]
    kinds: set[str]


def justify(history: History, evidence: Evidence) -> Decision | None:
    """What the evidence decides; None while it takes more reports to decide anything."""
    try:
        outcome, settled = _DECIDERS[history.step].decide(history, evidence)
    except UndecidedError:
        return None
    if not outcome:
        return Decision(void(history, evidence, ()), settled=False)
    return Decision(_entry(history, evidence, **outcome), settled)


def void(history: History, evidence: Evidence, absent: Collection[str]) -> pb.Entry:
    """An entry that gives up this attempt. It holds nothing against anyone."""
    rekey, models = _unreadable(history, evidence), {s.says.scan.model for s in evidence}
    spoiled = rekey or (_packed(history) and len(models) > 1)
    names = [] if spoiled else [name for name in history.members.active if name in absent]
    return _entry(history, evidence, void=pb.Void(absent=names, spoiled=spoiled, rekey=rekey))


def may_void(history: History) -> bool:
    """Whether the next step may be given up. That changes no model, and a repeat shows nothing new.

    An audit is never given up: asking again until the votes suit would forge a decision. Nor is the
    inspection of a sum that failed, or a cheat could slip away.
    """
    if history.step is Step.INSPECT:
        return history.purpose not in TRAINING
    return history.step in (Step.KEY, Step.SUM, *DECLARING)


def amend(history: History, signed: pb.SignedCharter) -> pb.Entry:
    """An entry that puts the admin's next charter in force. It may take any step's place."""
    amendments.successor(signed, history.charter)
    return _entry(history, [], amendment=signed)


def check(history: History, serialised: bytes) -> None:
    """Refuse a proposed entry unless its own evidence justifies it."""
    entry = parse(pb.Entry, serialised)
    if entry.HasField("amendment") or history.step not in _DECIDERS:
        if entry != amend(history, entry.amendment):
            raise PeerError("the proposed entry holds more than the new charter")
        return
    evidence = verify_all(entry.evidence, history)
    if stray := {statement.kind for statement in evidence} - _DECIDERS[history.step].kinds:
        raise PeerError(f"the proposed entry counts a {min(stray)!r} statement as a report")
    if may_void(history) and entry == void(history, evidence, entry.void.absent):
        return
    if not (decision := justify(history, evidence)) or entry != decision.entry:
        raise PeerError("the proposed entry is not the one that its reports justify")


def _entry(history: History, evidence: Iterable[Verified], **outcome: Any) -> pb.Entry:
    ordered = sorted(evidence, key=lambda statement: (statement.kind, statement.signer))
    return pb.Entry(
        format=rules.CURRENT.version,
        height=history.height,
        parent=history.head,
        evidence=[statement.signed for statement in ordered],
        **outcome,
    )


def _of_kind(evidence: Evidence, kind: str) -> list[Verified]:
    return [statement for statement in evidence if statement.kind == kind]


def _reports(history: History, evidence: Evidence, kind: str) -> tuple[list[Any], Count]:
    reports = [getattr(statement.says, kind) for statement in _of_kind(evidence, kind)]
    return reports, Count(history, len(reports))


def _unreadable(history: History, evidence: Evidence) -> bool:
    """Whether a member could not read the sum. A signed one is inspected instead."""
    return _packed(history) and any(s.says.scan.verdict == pb.UNREADABLE for s in evidence)


def _packed(history: History) -> bool:
    return history.step is Step.SUM and not history.sums.open.signed


def _key(history: History, evidence: Evidence) -> Outcome:
    reports, count = _reports(history, evidence, "opened")
    commitment = count.majority(report.commitment for report in reports)
    return {"key": pb.Opened(commitment=commitment)} if commitment else {}, True


def _start(history: History, evidence: Evidence) -> Outcome:
    reports, count = _reports(history, evidence, "start")
    for statement in evidence:
        declarations.check_claim(statement)
    if count.missing and history.charter.run.waits:  # Each one's claim is weighed against all.
        raise UndecidedError
    models = [pb.Start.FromString(report.SerializeToString()) for report in reports]
    for model in models:
        model.ClearField("task")
    if not (agreed := count.majority(model.SerializeToString() for model in models)):
        return {}, False
    start = pb.Start.FromString(agreed)
    # With no majority the commonest prevails, so that sites never train on two inferred losses.
    losses = sorted(report.task.loss for report in reports)
    loss = count.majority(losses)
    start.task.loss = (
        max(losses, key=lambda x: (bool(x), losses.count(x))) if loss is None else loss
    )
    start.task.unauditable = bool(count.majority(report.task.unauditable for report in reports))
    # Not settled: a client that is still loading its data is worth the wait.
    return {"start": start}, False


def _cohort(history: History, evidence: Evidence) -> Outcome:
    declared = _of_kind(evidence, "declaration")
    declarations.check(declared, history)
    names = {statement.signer for statement in declared}
    if not declarations.complete(names, history):
        raise UndecidedError
    members = [name for name in history.invited if name in names]
    moving = sum(any(statement.says.declaration.norms) for statement in declared)
    if history.step is Step.DIRECTION and moving < history.members.smallest_cohort:
        return {}, True  # A site that cannot examine the label adds zeros, which hide nobody.
    if history.selects:
        Count(history, len(votes := _of_kind(evidence, "kept")))
        kept = declarations.kept(declared, votes, history)
        return {"cohort": kept} if kept else {}, True
    return {"cohort": pb.CohortOutcome(members=members)}, True


def _sum(history: History, evidence: Evidence) -> Outcome:
    scans, count = _reports(history, evidence, "scan")
    cohort = history.sums.open
    failed = count.majority(s.inspection.SerializeToString() for s in scans)
    if failed:
        return {"inspection": pb.Inspection.FromString(failed)}, True
    agreed = count.majority((scan.model, scan.coherence) for scan in scans)
    if not agreed or not agreed[0]:
        return {}, False
    # The coordinator can alter one member's copy of a packed sum, and so take away its vote.
    misled = sum(scan.model != agreed[0] for scan in scans) if _packed(history) else 0
    scans = [scan for scan in scans if (scan.model, scan.coherence) == agreed]
    named = Counter(name for scan in scans for name in set(scan.flagged))
    if flagged := [name for name in cohort.members if named[name] >= count.needed]:
        return {"void": pb.Void(flagged=flagged)}, True
    count.await_if_close(named.elements())
    # The coordinator can keep the first samples from a member, and so take away its flags.
    lacking = {s.signer for s in evidence if s.says.scan.lacks_samples}
    if lacking and count.could_carry(named.elements(), len(lacking) + count.missing):
        return {"void": pb.Void(absent=[n for n in history.members.active if n in lacking])}, False
    verdicts = [scan.verdict for scan in scans]
    clean = verdicts.count(pb.CLEAN)
    verdict = count.majority(verdicts)
    settled = verdict is not None
    if not settled:
        count.await_if_close(verdicts)
    open_votes = [*named.elements(), *([] if settled else verdicts)]
    if misled and count.could_carry(open_votes, misled + count.missing):
        return {}, False
    if verdict not in (pb.CLEAN, pb.RUINED):
        lenient = history.charter.defence.policy.alarm_needs_majority
        verdict = pb.CLEAN if lenient and len(verdicts) - clean < count.needed else pb.ALARM
    outcome = pb.RoundOutcome(
        cohort=[n for n in history.charter.roster if n in (*cohort.members, *cohort.left_out)],
        left_out=cohort.left_out,
        model=agreed[0],
        coherence=agreed[1],
        verdict=verdict,
        rekey=_unreadable(history, evidence),
    )
    return {"round": outcome}, settled


def _findings(history: History, evidence: Evidence) -> Outcome:
    """Findings are worked out, not judged, so it is enough that one honest member signed them."""
    counts = Counter(s.says.findings.SerializeToString() for s in _of_kind(evidence, "findings"))
    agreed = [found for found, count in counts.items() if count > history.members.dishonest]
    if not agreed:
        raise UndecidedError
    return {"findings": pb.Findings.FromString(agreed[0])}, True


def _audit(history: History, evidence: Evidence) -> Outcome:
    reports, count = _reports(history, evidence, "audit")
    if history.step is Step.AUDIT:
        model = history.subject
    else:  # The digest of a splice is known only from the reports on it.
        model = history.open_incident.unlearned or count.majority(r.model for r in reports) or b""
    audits = [report for report in reports if report.model == model]
    verdict = count.majority(audit.verdict for audit in audits)
    settled, members = verdict is not None, len(history.members.active)
    against = sum(audit.verdict in OBJECTIONS for audit in audits)
    if not settled:
        count.await_if_close((report.model, report.verdict) for report in reports)
        count.await_if_close([OBJECTIONS] * against)
        incident = history.incident
        kept = not incident or (history.step is Step.AUDIT and incident.stands_without_audit)
        if against >= count.needed:  # They differ only on whether it has a trigger.
            verdict = pb.RUINED
        elif 2 * against >= members:
            verdict = pb.DISPUTED
        elif kept and 2 * (against + count.missing) >= members:
            # An inconclusive audit would keep this model, so the coordinator must not be able to
            # bring one about by leaving out the reports that reject it.
            raise UndecidedError
    agreeing = [audit for audit in audits if audit.verdict == verdict]
    named = Counter(label for audit in agreeing for label in set(audit.labels))
    skipped = Counter(label for audit in agreeing for label in set(audit.unexamined))
    # A label counts if more accusers name it than could be lying. If none is named that often, and
    # no missing report could change that, those named most often count.
    vouched, most = history.members.dishonest + 1, max(named.values(), default=0)
    if verdict == pb.BACKDOOR:
        count.await_if_close(named.elements())
        if most < vouched:
            count.await_if_close(named.elements(), vouched)
    enough = min(max(vouched, len(agreeing) // 2 + 1), most)
    outcome = pb.Audit(
        model=model,
        verdict=verdict or pb.INCONCLUSIVE,
        labels=sorted((n for n in named if named[n] >= enough), key=lambda n: (-named[n], n)),
        unexamined=sorted(label for label in skipped if 2 * skipped[label] > len(agreeing)),
    )
    return {"audit": outcome}, settled


def _remedy(history: History, evidence: Evidence) -> Outcome:
    """The splice that keeps most training and that a majority accepts."""
    reports, count = _reports(history, evidence, "cuts")
    incident, bases = history.open_incident, {model.round for model in history.references}
    # After a failed splice, only those that keep less of the suspect's training remain.
    ceiling = min(((s.base, s.cut) for s in incident.failed_splices), default=(incident.round, 0))
    accepted = Counter(
        (base, cut)
        for report in reports
        for base, cut in {(splice.base, splice.cut) for splice in report.accepted}
        if base in bases and cut < history.started.layers and (base, cut) < ceiling
    )
    options = [option for option, votes in accepted.items() if votes >= count.needed]
    base, cut = max(options, default=(0, 0))
    count.await_if_close(o for o in accepted.elements() if o > (base, cut) or not options)
    lost = sum(base < number < incident.round for number in history.lineage.cohorts)
    costly = [report.costly for report in reports if report.costly and lost >= RECENT_MODELS]
    count.await_if_close(costly)
    # Attackers take part in unlearning, so a splice is the safer repair wherever it is cheap.
    unlearn = (
        history.charter.defence.policy.unlearns
        and (base == 0 or len(costly) >= count.needed)
        and not incident.splice
        and incident.unlearnings < MAX_UNLEARNINGS
    )
    splice = pb.Splice(base=base, cut=cut) if options else None
    return {"remedy": pb.Remedy(splice=splice, unlearn=unlearn)}, False


_DECIDERS: dict[Step, Decider] = {
    Step.KEY: Decider(_key, {"opened"}),
    Step.START: Decider(_start, {"start"}),
    **dict.fromkeys(DECLARING, Decider(_cohort, {"declaration", "kept"})),
    Step.SUM: Decider(_sum, {"scan"}),
    Step.INSPECT: Decider(_findings, {"findings"}),
    **dict.fromkeys((Step.AUDIT, Step.CONFIRM), Decider(_audit, {"audit"})),
    Step.REMEDY: Decider(_remedy, {"cuts"}),
}
