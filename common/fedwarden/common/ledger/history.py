"""What a ledger means: the state of the run, and the step that comes next.

Every party replays the same entries into the same `History`, so the coordinator never tells a
client what to do. It only says that the next step has begun.
"""

import hashlib
from enum import Enum, auto

from fedwarden.common.config.charter import Charter
from fedwarden.common.ledger import forming, rules, tallies
from fedwarden.common.ledger.cohort import Cohort
from fedwarden.common.ledger.incidents import Failure, Incident, IncidentLog
from fedwarden.common.ledger.invitations import Invitations
from fedwarden.common.ledger.members import Members
from fedwarden.common.ledger.retention import CertifiedModel, Lineage
from fedwarden.common.ledger.steps import DECLARING, TRAINING, Step
from fedwarden.common.ledger.sums import Sums
from fedwarden.common.ledger.suspects import Suspects
from fedwarden.proto.v1 import ledger_pb2 as pb

START_ATTEMPTS = 2  # With each site's model as built, and then with the generator seeded again.
FLAGGED_ROUNDS = 8  # That a member sits out when its opened sample first fails screening.
# Screened attempts from one model. Each has half the sample of the last, so a cheat could otherwise
# have attempts given up until the sample shows nothing.
MAX_OPENINGS = 5


class Halt(Enum):
    """Why a run cannot go on under its present charter."""

    DIFFERENT_STARTING_MODELS = auto()
    TOO_MANY_FAILURES = auto()
    TOO_FEW_MEMBERS = auto()
    SAMPLES_SPENT = auto()
    NO_TRAINED_MODEL = auto()
    NOTHING_CHANGED = auto()


class History:
    """A ledger's entries, replayed. `apply` trusts them; `Chain` decides which get here.

    Attributes:
        height, head: The number of entries, and the hash of the last.
        rules: Those that the last entry was certified under.
        round: Rounds that are over, whatever became of their model.
        attempt: Void entries since the last step that got anywhere.
        key: The group secret's hash; empty while a new one is due.
        moved: Whether any round has changed the model.
        previous_charter: The one that the last amendment replaced.
    """

    def __init__(self, charter: Charter, charter_digest: bytes) -> None:
        self.charter = self.previous_charter = charter
        self.height, self.head, self.rules = 0, charter_digest, rules.FIRST
        self.round = self.attempt = 0
        self.key, self.keys_dealt = b"", 0
        self.start: pb.Start | None = None
        self.members, self.suspects = Members(charter), Suspects(charter.roster)
        self.lineage, self.sums = Lineage(), Sums()
        self._log, self._invitations = IncidentLog(self.lineage, self.suspects), Invitations()
        self._last_audit, self.moved = 0, False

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
        if (due := self._due) is Step.FINISHED:
            return due
        if not self.key:
            return Step.KEY
        if self.members.outsized:
            return Step.VOUCH
        if self.sums.cohort:
            return Step.INSPECT if self.sums.inspection else Step.SUM
        return due

    @property
    def purpose(self) -> Step:
        """The next step or, for a sum and its inspection, the step that its cohort came from."""
        step = self.step
        return self.sums.open.purpose if step in (Step.SUM, Step.INSPECT) else step

    @property
    def halt(self) -> Halt | None:
        if self.key and not self.start and self.attempt >= START_ATTEMPTS:
            return Halt.DIFFERENT_STARTING_MODELS
        if len(self.members.active) < self.members.smallest_cohort and self._due in DECLARING:
            return Halt.TOO_FEW_MEMBERS
        due, run = self._due, self.charter.run
        if due is Step.UNLEARN and self._retries_unlearning and self.attempt >= run.max_failures:
            return Halt.TOO_MANY_FAILURES
        spent = due in TRAINING and self.sums.openings[self.subject] >= MAX_OPENINGS
        if spent and not self.sums.cohort:
            return Halt.SAMPLES_SPENT
        if self.incident or self.sums.enquiry:
            return None
        if len(self.failures) >= run.max_failures:
            return Halt.TOO_MANY_FAILURES
        if self.all_rounds_done and self.model.round == 0:
            return Halt.NO_TRAINED_MODEL
        if self.all_rounds_done and not self.moved:
            return Halt.NOTHING_CHANGED
        return None

    @property
    def ended(self) -> bool:
        """Only a new charter can follow."""
        return self.step in (Step.FINISHED, Step.HALTED)

    @property
    def all_rounds_done(self) -> bool:
        return self.round >= self.charter.run.rounds

    @property
    def unauditable(self) -> bool:
        """Whether most members have said that the audit cannot examine their task."""
        return bool(self.start and self.start.task.unauditable)

    @property
    def audits(self) -> bool:
        return self.charter.defence.audits and not self.unauditable

    @property
    def screened(self) -> bool:
        """Whether the charter and the ledger let clients see samples of the updates of training."""
        screening = self.charter.screening
        due = screening.when == "always" or any(incident.labels for incident in self.incidents)
        return screening.rule != "off" and due

    @property
    def selects(self) -> bool:
        """Whether the screening rule picks the next cohort. A repeat keeps its members."""
        return self.screened and self.step in TRAINING and not self.repeated

    @property
    def signs(self) -> bool:
        """Whether the next cohort's uploads will be signed."""
        return self.step is Step.REPEAT or self.sums.signs(self.round)

    @property
    def repeated(self) -> Cohort | None:
        """The cohort whose members and updates the next one must have."""
        enquiry = self.sums.enquiry
        return enquiry.cohort if enquiry and self._due is Step.REPEAT else self.sums.repeat

    @property
    def work(self) -> str:
        """Names the updates of the next cohort. A member trains for each name once."""
        if self.repeated:
            return self.repeated.work
        unlearnings = self.incident.unlearnings if self.incident else 0
        parts = self._due.value, self.round, unlearnings, self.sums.generation
        return "-".join(map(str, (*parts, self.subject.hex()[:16])))

    @property
    def dealer(self) -> str:
        """Who deals the next group secret. The turn passes on after each deal and each failure."""
        active = self.members.active
        return active[(self.keys_dealt + self.attempt) % len(active)]

    @property
    def invited(self) -> tuple[str, ...]:
        """Who is asked to declare for the next cohort."""
        if self.repeated:
            return tuple(name for name in self.repeated.members if name in self.members.active)
        # Where absent members are awaited, no void entry may change who is sampled.
        run, attempt = self.charter.run, 0 if self.charter.run.waits else self.attempt
        return self._invitations.invited(run, self.members, self.round + 1, attempt)

    @property
    def subject(self) -> bytes:
        """The digest of the model that the next step starts from or examines."""
        if self.incident:
            return self.incident.suspect.digest
        return (self.sums.enquiry and self.sums.enquiry.suspect) or self.model.digest

    @property
    def references(self) -> list[CertifiedModel]:
        """Earlier models to compare the subject with, newest first."""
        subject_round = self.incident.round if self.incident else self.model.round
        return [model for model in reversed(self.lineage.models) if model.round < subject_round]

    @property
    def needed(self) -> list[bytes]:
        """The digest of every model and vector that a client must hold, the most urgent first."""
        if not self.start:
            return []
        sums = self.sums
        digests = [
            self.subject,
            self.incident.unlearned if self.incident else b"",
            sums.inspection.vector if sums.inspection else b"",
            sums.enquiry.direction if sums.enquiry else b"",
            *(model.digest for model in reversed(self.lineage.models)),
        ]
        return list(dict.fromkeys(filter(None, digests)))

    def apply(self, serialised: bytes) -> pb.Entry:
        """Advance by one certified entry, under the rules that it names."""
        entry, step, purpose = pb.Entry.FromString(serialised), self.step, self.purpose
        digest = hashlib.sha256(serialised).digest()
        self.rules = rules.following(self.rules, entry.format)
        was_open, known = self.incident, len(self.incidents)
        match entry.WhichOneof("outcome"):
            case "key":
                self.key, self.keys_dealt = entry.key.commitment, self.keys_dealt + 1
            case "start":
                self.start = entry.start
                self.lineage.adopt(CertifiedModel(0, entry.start.model, audited=True))
                self.members.claim(tallies.claims(entry))
            case "cohort":
                self.sums.cohort = forming.cohort(self, entry, digest)
            case "round":
                self._end_sum(entry.round, purpose)
            case "inspection":
                self.sums.inspection = entry.inspection
            case "findings":
                self._end_inspection(entry.findings)
            case "audit" if step is Step.CONFIRM:
                self._log.after_confirmation(entry, self.rules)
            case "audit":
                self._last_audit = self.round
                self._log.after_audit(entry, self.round, self.rules)
            case "remedy":
                self._log.after_remedy(entry.remedy, self.rules)
            case "void":
                self._void(entry.void, purpose)
            case "amendment":
                self._amend(Charter.model_validate_json(entry.amendment.charter))
        if was_open or len(self.incidents) > known:
            self.incidents[-1].entries.append(self.height)
            self._follow_up(self.incidents[-1])
        if enquiry := self.sums.enquiry:
            staying = set(enquiry.cohort.members).intersection(self.members.active)
            if len(staying) < self.members.smallest_cohort:  # Their sum would show too much.
                self.sums.start_afresh()
        if not entry.HasField("cohort"):
            self.attempt = self.attempt + 1 if entry.HasField("void") else 0
        self.height, self.head = self.height + 1, digest
        return entry

    @property
    def _due(self) -> Step:
        """What the run has to do next, once it has a group secret and its weights."""
        if not self.start:
            return Step.START
        if self.incident:
            return self.incident.stage
        if self.sums.enquiry:
            return self.sums.enquiry.stage
        if self._audit_due:
            return Step.AUDIT
        return Step.FINISHED if self.all_rounds_done else Step.ROUND

    @property
    def _retries_unlearning(self) -> bool:
        """Otherwise whoever can have an attempt given up could cancel a repair."""
        return self.rules.retries_unlearning and self.charter.run.waits

    @property
    def _audit_due(self) -> bool:
        defence = self.charter.defence
        if not self.audits or self.model.audited or self.model.undecided:
            return False
        every = defence.audit_every if defence.policy.scheduled_audits else 0
        return self.all_rounds_done or 0 < every <= self.round - self._last_audit

    def _amend(self, charter: Charter) -> None:
        # Whoever leaves knows the old secret, and whoever joins must not open earlier sums.
        if set(charter.members) != set(self.charter.members):
            self.key = b""
        self.previous_charter, self.charter = self.charter, charter
        active = self.members.active
        self.members.follow(charter)
        self.suspects.follow(charter.roster)
        self.sums.start_afresh()
        if charter.screening.budget != self.previous_charter.screening.budget:
            self.sums.openings.clear()
        if self.members.active != active:
            self.sums.last_round = None
        if charter.run.waits:
            self._invitations.clear()
        self.failures.clear()
        if self.start:  # With another roster or other settings, an audit may reach a majority.
            self.lineage.set_undecided(False)
        changed = charter.defence != self.previous_charter.defence
        if self.incident and changed and self.rules.new_defence_restarts_incident:
            self._log.restart(self.rules, audits=self.audits)

    def _end_sum(self, outcome: pb.RoundOutcome, purpose: Step) -> None:
        if outcome.rekey:
            self.key = b""
        cohort = self.sums.close() if self.sums.cohort else None  # Format 1 has no cohort entries.
        if purpose is Step.UNLEARN:
            self._log.after_unlearning(outcome)
        elif purpose is Step.DIRECTION:
            assert self.sums.enquiry
            self.sums.enquiry.direction = outcome.model
        else:
            self._end_round(outcome, cohort)

    def _end_round(self, outcome: pb.RoundOutcome, cohort: Cohort | None) -> None:
        self.round += 1
        self.sums.last_round, defence = cohort, self.charter.defence
        summed = tuple(name for name in outcome.cohort if name not in outcome.left_out)
        self.lineage.cohorts[self.round] = summed
        self.sums.last_coherence = outcome.coherence
        self.moved |= not cohort or not cohort.still
        explained = not self.sums.outgrown() if cohort and defence.policy.bounds else None
        model = CertifiedModel(self.round, outcome.model)
        self._log.after_scan(model, outcome, explained, self.rules, audits=self.audits)
        if outcome.verdict == pb.CLEAN:
            self.sums.accept_last_round()

    def _follow_up(self, incident: Incident) -> None:
        """Once an incident is over, ask who caused it."""
        policy = self.charter.defence.policy
        if not incident.outcome or self.rules.suspects_whole_cohorts:
            return
        if incident.cause == "alarm" and incident.outcome in ("cleared", "inconclusive"):
            self.sums.accept_last_round()
        unexplained = incident.explained is False or incident.cause == "ruined"
        if incident.labels and policy.attributes:
            self.sums.enquire(incident.suspect.digest)
        elif incident.outcome == "rolled_back" and unexplained and policy.bounds:
            self.sums.enquire()

    def _end_inspection(self, findings: pb.Findings) -> None:
        convicted, enquiry = bool(findings.convicted), self.sums.enquiry
        cohort = self.sums.close(repeat=True)
        if convicted:
            number = self.round + (cohort.purpose is Step.ROUND)
            self.members.convict(findings.convicted, number, tallies.offence_name(findings.offence))
            self.key = b""  # The convict must not read the sums that follow.
            if len(self.invited) < self.members.smallest_cohort:
                self.sums.start_afresh()
        elif findings.cosines:
            self.suspects.attribute(cohort, findings.cosines)
        if enquiry and self.sums.enquiry:
            self.sums.end_enquiry(convicted=convicted)

    def _void(self, void: pb.Void, purpose: Step) -> None:
        if void.rekey:
            self.key = b""
        if purpose not in DECLARING:
            return
        if void.spoiled:
            self.sums.spoiled(self.round)
        if self.sums.cohort:
            self.sums.close(repeat=True)
        if void.suspected:  # Only in format 1.
            self.suspects.were_present([tuple(void.suspected)])
        if purpose not in TRAINING:
            if not void.spoiled:  # An enquiry is not worth holding up the run for.
                self.sums.end_enquiry(convicted=False)
            return
        if void.flagged:
            self._invitations.sit_out(void.flagged, self.round, FLAGGED_ROUNDS)
            self.sums.start_afresh()
        elif void.absent:  # It may have lost its update, so everyone trains again.
            self._invitations.sit_out(() if self.charter.run.waits else void.absent, self.round)
            self.sums.start_afresh()
        if purpose is Step.ROUND or self._retries_unlearning:
            self._log.after_void(void, self.round + (purpose is Step.ROUND))
        elif not void.spoiled:
            self.sums.start_afresh()
            self._log.after_unlearning(None)
