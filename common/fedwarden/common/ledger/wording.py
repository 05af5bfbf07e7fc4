"""A ledger in words, for logs, `status`, `export` and the report."""

import logging

from fedwarden.common.config.charter import Charter
from fedwarden.common.ledger import tallies
from fedwarden.common.ledger.history import MAX_OPENINGS, Halt, History
from fedwarden.common.ledger.incidents import Failure, FailureCause, Incident
from fedwarden.common.ledger.metrics import Pooled
from fedwarden.common.ledger.retention import CertifiedModel
from fedwarden.common.ledger.steps import Step
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb

_AUDIT_OFF = "the charter turns the audit off, so nobody has looked for a backdoor"
_UNAUDITABLE = "the audit cannot examine this task, so nobody has looked for a backdoor"
_FAILURES: dict[FailureCause, str] = {
    "absent": "round {round} got no update from {members}",
    "unreadable": "the sum of {members} in round {round} was unreadable",
    "spoiled": "a member could not read the sum of round {round}",
    "flagged": "in round {round}, what {members} had summed did not pass screening",
    "outgrown": "the sum of round {round} was longer than the declared updates explain",
    "disagreement": "the reports on round {round} did not agree",
    "ruined": "round {round} of {members} was ruined",
    "alarm": "round {round} of {members} raised an alarm",
    "backdoor": "round {round} of {members} held a backdoor",
    "no_majority": "the audit of round {round} reached no majority (the clients' logs say why)",
}


def failure(failed: Failure) -> str:
    return _FAILURES[failed.cause].format(round=failed.round, members=", ".join(failed.members))


def halt_reason(history: History) -> str | None:
    causes = "; ".join(dict.fromkeys(map(failure, history.failures)))
    match history.halt:
        case Halt.DIFFERENT_STARTING_MODELS:
            return (
                "no majority of clients built the same starting model. The models differ in their "
                "layers or their loaded weights: give every client the same model code and files"
            )
        case Halt.TOO_MANY_FAILURES:
            return f"{len(history.failures)} rounds failed in a row: {causes}"
        case Halt.TOO_FEW_MEMBERS:
            return (
                f"{', '.join(history.members.convicted)} cheated, and a sum of the other "
                f"{len(history.members.active)} members would show their updates. The admin can "
                "add a site with `fedwarden admit`"
            )
        case Halt.SAMPLES_SPENT:
            return (
                f"{MAX_OPENINGS} attempts from one model have used up its screening budget "
                f"({causes}). Any other screening.budget renews it, and shows more of each update"
            )
        case Halt.NO_TRAINED_MODEL:
            return f"no trained model passed the checks: {causes}"
        case Halt.NOTHING_CHANGED:
            return (
                "training changed nothing at any site, so the model is still the starting one. A "
                "loop must change the model that it is given, and not a copy"
            )
        case None:
            return None


def caveat(history: History, model: CertifiedModel) -> str | None:
    """What a user should know before relying on `model`; None for a final one that passed."""
    objections = [i.objectors for i in history.incidents if i.suspect.digest == model.digest]
    against = f" ({', '.join(objections[-1])} voted against it)" if any(objections[-1:]) else ""
    if model in history.lineage.set_aside:
        return f"the run set this model aside after an incident{against}; it may hold a backdoor"
    if model.undecided:
        return f"the audit of this model reached no majority{against}, so it is not cleared"
    if history.charter.defence.audits and history.unauditable:
        unfinished = "" if history.step is Step.FINISHED else "the run has not finished, and "
        return f"{unfinished}{_UNAUDITABLE}"
    if history.step is not Step.FINISHED:
        return "the run has not finished, so this model has not had the final audit"
    if model.audited:
        return None
    if history.charter.defence.audits:
        return "this model was not audited itself"
    return _AUDIT_OFF


def checks(charter: Charter, *, unauditable: bool) -> str:
    """In one line, which checks a task gets."""
    defence, screening = charter.defence, charter.screening
    audits = defence.audits and not unauditable
    applied = {
        "the bound": defence.policy.bounds,
        "the scan": defence.policy.checks,
        "screening": screening.rule != "off" and screening.when == "always",
        "the audit": audits,
        "screening after a backdoor": screening.when == "after_backdoor" and audits,
    }
    listed = f"checks: {', '.join(name for name in applied if applied[name]) or 'none'}"
    return listed if audits else f"{listed}; {_UNAUDITABLE if defence.audits else _AUDIT_OFF}"


def awaited(notice: wire.Waiting, history: History | None = None) -> str:
    """Whom a phase lacks. Given the history, a paused one comes with its remedy."""
    state = "paused" if notice.paused else f"{notice.seconds_left} s left"
    advice = history and notice.paused and remedy(history, notice)
    text = f"{notice.phase}: waiting for {', '.join(notice.members) or 'a majority'} ({state})"
    return f"{text}; {advice}" if advice else text


def remedy(history: History, notice: wire.Waiting) -> str | None:
    """What the admin can do about a wait for members who may be gone."""
    names = [name for name in notice.members if name in history.members.active]
    if not names or not history.charter.run.waits or history.ended or history.step is Step.VOUCH:
        return None
    check = f"if {', '.join(names)} will not be back, the admin can check that with the site and"
    members = history.members
    left = len(members.active) - len(names)
    if left < max(history.charter.run.min_cohort, members.majority):
        return f"{check} replace it, with `fedwarden admit` and then `fedwarden remove`"
    if left < members.dishonest + 2:
        return (
            f"{check}, if at most {left - 2} of the rest can be dishonest, run: fedwarden sign DIR "
            f"--set run.dishonest={left - 2} && fedwarden excuse DIR {' '.join(names)}"
        )
    return f"{check} run: fedwarden excuse DIR {' '.join(names)}"


def conviction(member: str, round: int, cause: str) -> str:
    return f"convicted in round {round}: {member}, who {cause}"


def weight_warnings(history: History) -> list[str]:
    """On claims that wait for the admin, and on a site whose update shows in every sum."""
    members, warnings = history.members, []
    weights = {name: count for name, count in members.weights.items() if name in members.active}
    counts = weights | members.outsized
    for name, claim in members.outsized.items():
        others = ", ".join(f"{n} {count:,}" for n, count in counts.items() if n != name)
        warnings.append(
            f"{name} claims {claim:,} samples, far more than the others ({others}). The run waits "
            f"until the admin has checked that, and run: fedwarden vouch DIR {name} {claim}"
        )
    total = sum(counts.values())
    return warnings + [
        f"{name} has {count / total:.0%} of the weight, so every client can see roughly its "
        "update in each sum. A lower count in `fedwarden vouch` hides it better."
        for name, count in counts.items()
        if 2 * count > total and len(counts) > 2
    ]


def describe(entry: pb.Entry, step: Step, history: History, pooled: Pooled) -> str:
    """One line on the entry that ended `step`, given the history just after it."""
    incident = history.incidents[-1] if history.incidents else None
    if not incident or not incident.outcome or entry.height not in incident.entries:
        return _event(entry, step, history, pooled)
    rolled_back = f" to round {history.model.round}" if incident.outcome == "rolled_back" else ""
    return f"{_event(entry, step, history, pooled)}; {ending(incident)}{rolled_back}"


def ending(incident: Incident) -> str:
    """How an incident has ended."""
    return {
        "cleared": "a false alarm" if incident.audits else "kept, and no audit has looked at it",
        "inconclusive": "the model is kept, but not cleared",
        "repaired": "backdoor repaired",
        "rolled_back": "rolled back",
        None: "still open",
    }[incident.outcome]


def _event(entry: pb.Entry, step: Step, history: History, pooled: Pooled) -> str:
    tally = ", ".join(f"{len(names)} {verdict}" for verdict, names in tallies.votes(entry).items())
    match entry.WhichOneof("outcome"):
        case "key":
            return "group secret agreed"
        case "start":
            return f"starting model certified: {entry.start.values:,} values"
        case "cohort":
            return _cohort(history, step)
        case "round" if step is Step.DIRECTION:
            return "attribution: summed the direction in which the backdoor grows"
        case "inspection" if step is Step.REPEAT:
            return "enquiry: measuring each update of the suspect round"
        case "inspection":
            return "inspection: the signed uploads do not add up to what was declared"
        case "findings":
            return _findings(entry.findings, history)
        case "round":
            number = f"round {history.round}/{history.charter.run.rounds}"
            title = "unlearning" if step is Step.UNLEARN else number
            quality = f", {pooled}" if pooled.values else ""
            size, left_out = len(entry.round.cohort), len(entry.round.left_out)
            summed = f"{size - left_out} of {size}" if left_out else size
            checked = history.charter.defence.policy.checks
            scan = f"scan: {tally}" if checked else "the defence is off"
            return f"{title}: {summed} updates summed{quality}; {scan}"
        case "amendment":
            changes = history.charter.changes_from(history.previous_charter)
            return f"charter version {history.charter.version}: {'; '.join(changes)}"
        case "audit":
            title = "audit of the repair" if step is Step.CONFIRM else "audit"
            labels = ", ".join(map(str, entry.audit.labels))
            on = f" on label {labels}" if entry.audit.verdict == pb.BACKDOOR else ""
            return f"{title}: {tallies.verdict_name(entry.audit.verdict)}{on} ({tally})"
        case "remedy" if entry.remedy.unlearn:
            return "remedy: unlearn the trigger, since a splice would lose too much training"
        case "remedy" if entry.remedy.splice.cut and history.start:
            kept = f"{entry.remedy.splice.cut} of {history.start.layers} layers"
            return f"splice: keep {kept}, take the rest from round {entry.remedy.splice.base}"
        case "remedy":
            return "splice: no majority accepts a cut"
    absent = f"no answer from {', '.join(entry.void.absent)}" if entry.void.absent else ""
    cause = failure(history.failures[-1]) if step is Step.ROUND else absent or "no agreement"
    return f"{step.value} attempt given up: {cause}"


def _cohort(history: History, step: Step) -> str:
    if not (cohort := history.sums.cohort):
        return "a new member's weight waits for the admin"
    title = f"round {history.round + 1}" if step is Step.ROUND else step.value
    shrunk = [
        f"{n} to {min(cohort.shrink(n)):.0%}" for n in cohort.members if min(cohort.shrink(n)) < 1
    ]
    scaled = f"; the bound scales down {', '.join(shrunk)}" if shrunk else ""
    return f"{title}: {len(cohort.members)} updates declared{scaled}"


def _findings(findings: pb.Findings, history: History) -> str:
    if findings.convicted:
        names = ", ".join(findings.convicted)
        return f"inspection: convicted {names}, who {tallies.offence_name(findings.offence)}"
    if not findings.cosines:
        return "inspection: every update was within its bound"
    ranked = ", ".join(f"{n} ({history.suspects.scores[n]:.2f})" for n in history.suspects.ranked)
    return f"attribution: the suspects are {ranked}" if ranked else "attribution: nobody stands out"


def log_lines(
    entry: pb.Entry, step: Step, history: History, pooled: Pooled
) -> list[tuple[str, int]]:
    """What a party logs on a new entry, and at which level."""
    cohort = history.sums.cohort
    routine = cohort and all(min(cohort.shrink(name)) == 1 for name in cohort.members)
    level = logging.DEBUG if entry.HasField("cohort") and routine else logging.INFO
    lines = [
        (
            describe(entry, step, history, pooled),
            logging.WARNING if entry.findings.convicted else level,
        )
    ]
    if entry.HasField("start") and history.unauditable:
        lines.append((checks(history.charter, unauditable=True), logging.WARNING))
    if entry.HasField("cohort") and cohort and step is Step.ROUND and not cohort.trained:
        what = "nothing" if cohort.still else "no parameter"
        lines.append(
            (f"round {history.round + 1}: training changed {what} at any site", logging.WARNING)
        )
    if entry.HasField("start") or entry.HasField("amendment") or history.members.outsized:
        lines += [(warning, logging.WARNING) for warning in weight_warnings(history)]
    return lines
