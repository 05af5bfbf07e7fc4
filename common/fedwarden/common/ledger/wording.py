"""A ledger in words, for logs, `status`, `export` and the report."""

from fedwarden.common.ledger import tallies
from fedwarden.common.ledger.history import Halt, History
from fedwarden.common.ledger.incidents import Failure, FailureCause
from fedwarden.common.ledger.retention import CertifiedModel
from fedwarden.common.ledger.steps import Step
from fedwarden.proto.v1 import federation_pb2 as wire
from fedwarden.proto.v1 import ledger_pb2 as pb

_FAILURES: dict[FailureCause, str] = {
    "absent": "round {round} got no update from {members}",
    "unreadable": "the sum of {members} in round {round} was unreadable",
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
        case Halt.NO_TRAINED_MODEL:
            return f"no trained model passed the checks: {causes}"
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
    if history.step is not Step.FINISHED:
        return "the run has not finished, so this model has not had the final audit"
    if model.audited:
        return None
    if history.charter.defence.audits:
        return "this model was not audited itself"
    return "the charter turns the audit off, so nobody has looked for a backdoor"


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
        "inconclusive": "the model is kept, but not cleared",
        "repaired": "backdoor repaired",
        "rolled_back": f"rolled back to round {history.model.round}",
    }
    return f"{_event(entry, step, history)}; {endings[incident.outcome]}"


def _event(entry: pb.Entry, step: Step, history: History) -> str:
    tally = ", ".join(f"{len(names)} {verdict}" for verdict, names in tallies.votes(entry).items())
    match entry.WhichOneof("outcome"):
        case "key":
            return "group secret agreed"
        case "start":
            return f"starting model certified: {entry.start.values:,} values"
        case "round":
            number = f"round {history.round}/{history.charter.run.rounds}"
            title = "unlearning" if step is Step.UNLEARN else number
            pooled = tallies.metrics(entry)
            quality = f", accuracy {pooled.accuracy:.1%}" if pooled else ""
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
    cause = failure(history.failures[-1]) if step is Step.ROUND else "no agreement"
    return f"{step.value} attempt given up: {cause}"
