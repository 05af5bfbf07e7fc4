"""What a ledger means: the state of the run, and the step that comes next.

A run is a sequence of steps, and each step ends in exactly one certified entry. Every party folds
the same entries into the same `History`, so the coordinator never tells a client what to do. It
only says that the next step has begun.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from fedwarden.common.config.charter import Charter
from fedwarden.common.ledger.tracing import Tracing
from fedwarden.proto.v1 import ledger_pb2 as pb

RECENT_MODELS = 4
MAX_SPLICES = 2
MAX_UNLEARNINGS = 2


class Step(Enum):
    KEY = "key"
    START = "start"
    ROUND = "round"
    AUDIT = "audit"
    REMEDY = "remedy"
    UNLEARN = "unlearn"
    CONFIRM = "confirm"
    FINISHED = "finished"
    HALTED = "halted"


@dataclass(frozen=True)
class CertifiedModel:
    """A certified model, and the round that produced it."""

    round: int
    digest: bytes
    audited: bool = False


@dataclass
class Incident:
    """One suspect model, from the first doubt to the outcome.

    Attributes:
        stage: The step that the open incident is waiting for.
        splice: The splice under audit, or the last one tried.
        unlearned: The digest of the unlearned model under audit.
        entries: The ledger heights of all its entries.
        audits: Those of its audits, the suspect's first.
        clean_round: The last round that is believed to precede the backdoor.
    """

    round: int
    cause: Literal["alarm", "audit", "ruined"]
    suspect: bytes
    stage: Step = Step.AUDIT
    labels: tuple[int, ...] = ()
    outcome: Literal["cleared", "repaired", "rolled_back"] | None = None
    splice: pb.Splice | None = None
    failed_splices: list[pb.Splice] = field(default_factory=list)
    unlearned: bytes = b""
    unlearnings: int = 0
    entries: list[int] = field(default_factory=list)
    audits: list[int] = field(default_factory=list)
    clean_round: int | None = None


class History:
    """The fold of a ledger's entries. `apply` trusts them; `chain` decides which get here."""

    def __init__(self, charter: Charter, charter_digest: bytes) -> None:
        self.charter = charter
        self.height = 0
        self.head = charter_digest
        self.round = 0  # Rounds that are over, whatever became of their model.
        self.attempt = 0  # Void entries since the last step that got anywhere.
        self.key = b""  # The group secret's hash; empty while a new one is due.
        self.keys_dealt = 0
        self.start: pb.Start | None = None
        self.marks: list[CertifiedModel] = []  # Oldest first. The last is the working model.
        self.cohorts: dict[int, tuple[str, ...]] = {}  # Whose updates each round summed.
        self.incidents: list[Incident] = []
        self.failures: list[str] = []  # What went wrong since the last accepted round.
        self.changes: list[str] = []  # What the last amendment did.
        self.tracing = Tracing(charter)
        self._last_audit = 0

    @property
    def model(self) -> CertifiedModel:
        return self.marks[-1]

    @property
    def incident(self) -> Incident | None:
        """The incident that is still open."""
        return self.incidents[-1] if self.incidents and not self.incidents[-1].outcome else None

    @property
    def open_incident(self) -> Incident:
        assert self.incident
        return self.incident

    @property
    def step(self) -> Step:
        if self.halt_reason:
            return Step.HALTED
        if self.marks and not self.incident and self._all_rounds_done and not self._audit_due:
            return Step.FINISHED
        if not self.key:
            return Step.KEY
        if not self.marks:
            return Step.START
        if self.incident:
            return self.incident.stage
        return Step.AUDIT if self._audit_due else Step.ROUND

    @property
    def halt_reason(self) -> str | None:
        if self.key and not self.marks and self.attempt > 1:
            return (
                "no majority of clients built the same starting model. The models differ in their "
                "layers or their loaded weights: give every client the same model code and files"
            )
        if self.incident:
            return None
        causes = "; ".join(dict.fromkeys(self.failures))
        if len(self.failures) >= self.charter.run.max_failures:
            return f"{len(self.failures)} rounds failed in a row: {causes}"
        if self._all_rounds_done and self.model.round == 0:
            return f"no trained model passed the checks: {causes}"
        return None

    @property
    def ended(self) -> bool:
        """Only a new charter can follow."""
        return self.step in (Step.FINISHED, Step.HALTED)

    @property
    def screened(self) -> bool:
        """Whether the charter and the ledger let clients see samples of this round's updates."""
        screening = self.charter.screening
        due = screening.when == "always" or any(incident.labels for incident in self.incidents)
        return screening.rule != "off" and due

    @property
    def dealer(self) -> str:
        members = self.charter.members
        return members[(self.keys_dealt + self.attempt) % len(members)].name

    @property
    def invited(self) -> tuple[str, ...]:
        return self.tracing.invited(self.round + 1, self.attempt)

    @property
    def subject(self) -> bytes:
        """The model that the next step starts from or examines."""
        return self.incident.suspect if self.incident else self.model.digest

    @property
    def references(self) -> list[CertifiedModel]:
        """Earlier models to compare the subject with, newest first."""
        subject_round = self.incident.round if self.incident else self.model.round
        return [mark for mark in reversed(self.marks) if mark.round < subject_round]

    @property
    def needed(self) -> list[bytes]:
        """Every model that a client must hold, the most urgent first."""
        if not self.marks:
            return []
        incident = [self.incident.suspect, self.incident.unlearned] if self.incident else []
        digests = [*incident, *(mark.digest for mark in reversed(self.marks))]
        return list(dict.fromkeys(filter(None, digests)))

    def apply(self, serialised: bytes) -> pb.Entry:
        """Advance by one certified entry."""
        entry, step = pb.Entry.FromString(serialised), self.step
        was_open, known = self.incident, len(self.incidents)
        match entry.WhichOneof("outcome"):
            case "key":
                self.key, self.keys_dealt = entry.key.commitment, self.keys_dealt + 1
            case "start":
                self.start, self.marks = (
                    entry.start,
                    [CertifiedModel(0, entry.start.model, audited=True)],
                )
            case "round":
                self._end_round(entry.round, step)
            case "audit" if step is Step.CONFIRM:
                self._confirm(entry.audit)
            case "audit":
                self._audit(entry.audit)
            case "remedy":
                self._remedy(entry.remedy)
            case "void":
                self._void(entry.void, step)
            case "amendment":
                self._amend(Charter.model_validate_json(entry.amendment.charter))
        if was_open or len(self.incidents) > known:
            self.incidents[-1].entries.append(self.height)
        self.attempt = self.attempt + 1 if entry.HasField("void") else 0
        self.height, self.head = self.height + 1, hashlib.sha256(serialised).digest()
        return entry

    @property
    def _all_rounds_done(self) -> bool:
        return self.round >= self.charter.run.rounds

    @property
    def _audit_due(self) -> bool:
        defence = self.charter.defence
        if not defence.audits or self.model.audited:
            return False
        every = defence.audit_every if defence.profile == "default" else 0
        return self._all_rounds_done or 0 < every <= self.round - self._last_audit

    def _amend(self, charter: Charter) -> None:
        # Whoever leaves knows the old secret, and whoever joins must not open earlier sums.
        if set(charter.members) != set(self.charter.members):
            self.key = b""
        self.changes, self.charter = charter.changes_from(self.charter), charter
        self.tracing.follow(charter)
        self.failures.clear()

    def _end_round(self, outcome: pb.RoundOutcome, step: Step) -> None:
        if outcome.rekey:
            self.key = b""
        if step is Step.UNLEARN:
            incident = self.open_incident
            if outcome.verdict == pb.RUINED:
                incident.stage = Step.REMEDY
            else:
                incident.stage, incident.unlearned = Step.CONFIRM, outcome.model
            return
        self.round += 1
        self.cohorts[self.round] = tuple(n for n in outcome.cohort if n not in outcome.left_out)
        if outcome.verdict == pb.CLEAN:
            self._adopt(CertifiedModel(self.round, outcome.model))
            self.failures.clear()
            return
        ruined = outcome.verdict == pb.RUINED
        self.incidents.append(Incident(self.round, "ruined" if ruined else "alarm", outcome.model))
        if ruined or not self.charter.defence.audits:
            self._suspect(self.model.round, "was ruined" if ruined else "raised an alarm")
            self._roll_back(self.model.round)

    def _audit(self, audit: pb.Audit) -> None:
        self._last_audit = self.round
        if not self.incident:
            if audit.verdict == pb.CLEAN:
                self._adopt(CertifiedModel(self.model.round, audit.model, audited=True))
                return
            self.incidents.append(Incident(self.round, "audit", self.marks.pop().digest))
        incident = self.open_incident
        incident.audits.append(self.height)
        if audit.verdict == pb.CLEAN:
            self._adopt(CertifiedModel(incident.round, audit.model, audited=True))
            incident.outcome = "cleared"
            self.failures.clear()
        elif audit.verdict == pb.BACKDOOR:
            incident.labels, incident.stage = tuple(audit.labels), Step.REMEDY
        elif audit.verdict == pb.RUINED:
            self._suspect(self.model.round, "was ruined")
            self._roll_back(self.model.round)
        else:
            self.failures.append(
                f"the audit of round {incident.round} reached no majority (the "
                "clients' logs say why)"
            )
            self._roll_back(self._last_audited)

    def _remedy(self, remedy: pb.Remedy) -> None:
        incident, base = self.open_incident, remedy.splice.base
        if incident.clean_round is None:
            self._suspect(base, "held a backdoor")
        if remedy.unlearn:
            incident.stage, incident.unlearnings = Step.UNLEARN, incident.unlearnings + 1
        elif remedy.splice.cut:
            incident.stage, incident.splice = Step.CONFIRM, remedy.splice
        else:
            self._roll_back(base if remedy.HasField("splice") else self._last_audited)

    def _confirm(self, audit: pb.Audit) -> None:
        incident = self.open_incident
        incident.audits.append(self.height)
        if audit.verdict == pb.CLEAN:
            self._forget_after(
                incident.splice.base if incident.splice else incident.clean_round or 0
            )
            self._adopt(CertifiedModel(incident.round, audit.model, audited=True))
            incident.outcome = "repaired"
        elif incident.unlearned:
            incident.stage, incident.unlearned = Step.REMEDY, b""
        else:
            assert incident.splice
            incident.failed_splices.append(incident.splice)
            incident.stage = Step.REMEDY
            if len(incident.failed_splices) >= MAX_SPLICES:
                self._roll_back(incident.splice.base)

    def _void(self, void: pb.Void, step: Step) -> None:
        if void.rekey:
            self.key = b""
        if step not in (Step.ROUND, Step.UNLEARN):
            return
        self.tracing.sit_out(void.absent, self.round)
        if void.suspected:
            self.tracing.suspect([tuple(void.suspected)], self.round)
        if step is Step.UNLEARN:
            self.open_incident.stage = Step.REMEDY
        elif void.suspected:
            cohort = _names(void.suspected)
            self.failures.append(f"the sum of {cohort} in round {self.round + 1} was unreadable")
        elif void.absent:
            self.failures.append(f"round {self.round + 1} got no update from {_names(void.absent)}")
        else:
            self.failures.append(f"the reports on round {self.round + 1} did not agree")

    def _suspect(self, clean_round: int, what: str) -> None:
        """Put every cohort that built the suspect model since `clean_round` under suspicion."""
        incident = self.open_incident
        incident.clean_round = clean_round
        rounds = range(clean_round + 1, incident.round + 1)
        self.tracing.suspect([self.cohorts[n] for n in rounds if n in self.cohorts], self.round)
        cohort = _names(self.cohorts.get(incident.round, ()))
        self.failures.append(f"round {incident.round} of {cohort} {what}")

    @property
    def _last_audited(self) -> int:
        return max(mark.round for mark in self.marks if mark.audited)

    def _roll_back(self, round_number: int) -> None:
        self._forget_after(round_number)
        self.open_incident.outcome = "rolled_back"

    def _forget_after(self, round_number: int) -> None:
        """Drop later models, which may be tainted, and cohorts whose work has gone with them."""
        self.marks = [mark for mark in self.marks if mark.round <= round_number]
        self.cohorts = {n: cohort for n, cohort in self.cohorts.items() if n <= round_number}

    def _adopt(self, mark: CertifiedModel) -> None:
        """Make `mark` the working model, and thin the older ones to exponential spacing."""
        marks = [old for old in self.marks if old.round < mark.round] + [mark]
        kept = set(marks[-RECENT_MODELS:]) | {marks[0]}
        for group in (marks[1:], [old for old in marks[1:] if old.audited]):
            # The oldest of each band of ages 1, 2-3, 4-7, ... survives to enter the next band.
            kept |= set({(mark.round - m.round).bit_length(): m for m in reversed(group)}.values())
        kept.add(max((old for old in marks if old.audited), key=lambda old: old.round))
        self.marks = [old for old in marks if old in kept]


def _names(members: Iterable[str]) -> str:
    return ", ".join(members)
