"""What a ledger means: the state of the run, and the step that comes next.

Every party replays the same entries into the same `History`, so the coordinator never tells a
client what to do. It only says that the next step has begun.
"""

import hashlib
from enum import Enum, auto

from fedwarden.common.config.charter import Charter
from fedwarden.common.ledger import rules
from fedwarden.common.ledger.incidents import Failure, Incident, IncidentLog
from fedwarden.common.ledger.retention import CertifiedModel, Lineage
from fedwarden.common.ledger.steps import Step
from fedwarden.common.ledger.tracing import Tracing
from fedwarden.proto.v1 import ledger_pb2 as pb

START_ATTEMPTS = 2  # With each site's model as built, and then with the generator seeded again.


class Halt(Enum):
    """Why a run cannot go on under its present charter."""

    DIFFERENT_STARTING_MODELS = auto()
    TOO_MANY_FAILURES = auto()
    NO_TRAINED_MODEL = auto()


class History:
    """A ledger's entries, replayed. `apply` trusts them; `Chain` decides which get here.

    Attributes:
        height, head: The number of entries, and the hash of the last.
        rules: Those that the last entry was certified under.
        round: Rounds that are over, whatever became of their model.
        attempt: Void entries since the last step that got anywhere.
        key: The group secret's hash; empty while a new one is due.
        previous_charter: The one that the last amendment replaced.
    """

    def __init__(self, charter: Charter, charter_digest: bytes) -> None:
        self.charter = self.previous_charter = charter
        self.height, self.head, self.rules = 0, charter_digest, rules.FIRST
        self.round = self.attempt = 0
        self.key, self.keys_dealt = b"", 0
        self.start: pb.Start | None = None
        self.lineage, self.tracing = Lineage(), Tracing(charter)
        self._log = IncidentLog(self.lineage, self.tracing)
        self._last_audit = 0

    @property
    def started(self) -> pb.Start:
        """The start entry, for a step that can only come after it."""
        assert self.start
        return self.start

    @property
    def model(self) -> CertifiedModel:
        """The working model. There is one once the start is certified."""
        return self.lineage.working

    @property
    def incidents(self) -> list[Incident]:
        return self._log.incidents

    @property
    def failures(self) -> list[Failure]:
        return self._log.failures

    @property
    def incident(self) -> Incident | None:
        """The incident that is still open."""
        return self._log.open

    @property
    def open_incident(self) -> Incident:
        assert self.incident
        return self.incident

    @property
    def step(self) -> Step:
        if self.halt:
            return Step.HALTED
        if self.start and not self.incident and self.all_rounds_done and not self._audit_due:
            return Step.FINISHED
        if not self.key:
            return Step.KEY
        if not self.start:
            return Step.START
        if self.incident:
            return self.incident.stage
        return Step.AUDIT if self._audit_due else Step.ROUND

    @property
    def halt(self) -> Halt | None:
        if self.key and not self.start and self.attempt >= START_ATTEMPTS:
            return Halt.DIFFERENT_STARTING_MODELS
        if self.incident:
            return None
        if len(self.failures) >= self.charter.run.max_failures:
            return Halt.TOO_MANY_FAILURES
        if self.all_rounds_done and self.model.round == 0:
            return Halt.NO_TRAINED_MODEL
        return None

    @property
    def ended(self) -> bool:
        """Only a new charter can follow."""
        return self.step in (Step.FINISHED, Step.HALTED)

    @property
    def all_rounds_done(self) -> bool:
        return self.round >= self.charter.run.rounds

    @property
    def screened(self) -> bool:
        """Whether the charter and the ledger let clients see samples of this round's updates."""
        screening = self.charter.screening
        due = screening.when == "always" or any(incident.labels for incident in self.incidents)
        return screening.rule != "off" and due

    @property
    def dealer(self) -> str:
        """Who deals the next group secret. The turn passes on after each deal and each failure."""
        members = self.charter.members
        return members[(self.keys_dealt + self.attempt) % len(members)].name

    @property
    def invited(self) -> tuple[str, ...]:
        return self.tracing.invited(self.round + 1, self.attempt)

    @property
    def subject(self) -> bytes:
        """The digest of the model that the next step starts from or examines."""
        return (self.incident.suspect if self.incident else self.model).digest

    @property
    def references(self) -> list[CertifiedModel]:
        """Earlier models to compare the subject with, newest first."""
        subject_round = self.incident.round if self.incident else self.model.round
        return [model for model in reversed(self.lineage.models) if model.round < subject_round]

    @property
    def needed(self) -> list[bytes]:
        """The digest of every model that a client must hold, the most urgent first."""
        incident = [self.subject, self.incident.unlearned] if self.incident else []
        digests = [*incident, *(model.digest for model in reversed(self.lineage.models))]
        return list(dict.fromkeys(filter(None, digests)))

    def apply(self, serialised: bytes) -> pb.Entry:
        """Advance by one certified entry, under the rules that it names."""
        entry, step = pb.Entry.FromString(serialised), self.step
        self.rules = rules.following(self.rules, entry.format)
        was_open, known = self.incident, len(self.incidents)
        match entry.WhichOneof("outcome"):
            case "key":
                self.key, self.keys_dealt = entry.key.commitment, self.keys_dealt + 1
            case "start":
                self.start = entry.start
                self.lineage.adopt(CertifiedModel(0, entry.start.model, audited=True))
            case "round":
                self._end_round(entry.round, step)
            case "audit" if step is Step.CONFIRM:
                self._log.after_confirmation(entry, self.rules)
            case "audit":
                self._last_audit = self.round
                self._log.after_audit(entry, self.round, self.rules)
            case "remedy":
                self._log.after_remedy(entry.remedy, self.rules)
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
    def _audit_due(self) -> bool:
        defence = self.charter.defence
        if not defence.audits or self.model.audited or self.model.undecided:
            return False
        every = defence.audit_every if defence.policy.scheduled_audits else 0
        return self.all_rounds_done or 0 < every <= self.round - self._last_audit

    def _amend(self, charter: Charter) -> None:
        # Whoever leaves knows the old secret, and whoever joins must not open earlier sums.
        if set(charter.members) != set(self.charter.members):
            self.key = b""
        self.previous_charter, self.charter = self.charter, charter
        self.tracing.follow(charter)
        self.failures.clear()
        if self.start:  # With another roster or other settings, an audit may reach a majority.
            self.lineage.set_undecided(False)

    def _end_round(self, outcome: pb.RoundOutcome, step: Step) -> None:
        if outcome.rekey:
            self.key = b""
        if step is Step.UNLEARN:
            self._log.after_unlearning(outcome)
            return
        self.round += 1
        summed = tuple(name for name in outcome.cohort if name not in outcome.left_out)
        self.lineage.cohorts[self.round] = summed
        model = CertifiedModel(self.round, outcome.model)
        self._log.after_scan(model, outcome, self.rules, audits=self.charter.defence.audits)

    def _void(self, void: pb.Void, step: Step) -> None:
        if void.rekey:
            self.key = b""
        if step not in (Step.ROUND, Step.UNLEARN):
            return
        self.tracing.sit_out(void.absent, self.round)
        if void.suspected:
            self.tracing.suspect([tuple(void.suspected)], self.round)
        if step is Step.UNLEARN:
            self._log.after_unlearning(None)
        else:
            self._log.after_void(void, self.round + 1)
