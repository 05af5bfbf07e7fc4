"""What follows from each verdict: an audit, a repair, a rollback, or going on."""

from dataclasses import dataclass, field
from typing import Literal

from fedwarden.common.ledger import tallies
from fedwarden.common.ledger.retention import CertifiedModel, Lineage
from fedwarden.common.ledger.rules import Rules
from fedwarden.common.ledger.steps import Step
from fedwarden.common.ledger.suspects import Suspects
from fedwarden.proto.v1 import ledger_pb2 as pb

# Each try at a repair costs every site an audit. After this many of a kind, the run moves on.
MAX_SPLICES = 2
MAX_UNLEARNINGS = 2

FailureCause = Literal[
    "absent",
    "unreadable",
    "spoiled",
    "flagged",
    "outgrown",
    "disagreement",
    "ruined",
    "alarm",
    "backdoor",
    "no_majority",
]


@dataclass(frozen=True)
class Failure:
    """Why a round, or an attempt at it, left no model, and whom that concerns."""

    cause: FailureCause
    round: int
    members: tuple[str, ...] = ()


@dataclass
class Incident:
    """One suspect model, from the first doubt to the outcome.

    Attributes:
        explained: Whether the declared norms account for the length of its round's sum. None where
            the profile has no bounds, or no scan began the incident.
        stage: The step that the open incident is waiting for.
        labels: Those on which a majority found a backdoor.
        objectors: Who voted against the suspect, if its audit had no majority.
        contested: There were some, and no more members called it clean.
        splice: The splice under audit, or the last one tried.
        unlearned: The digest of the unlearned model under audit.
        entries: The ledger heights of all its entries.
        audits: Those of its audits, the suspect's first.
        clean_round: The last round that is believed to precede the backdoor.
    """

    round: int
    cause: Literal["alarm", "audit", "ruined"]
    suspect: CertifiedModel
    explained: bool | None = None
    stage: Step = Step.AUDIT
    labels: tuple[int, ...] = ()
    objectors: tuple[str, ...] = ()
    contested: bool = False
    outcome: Literal["cleared", "inconclusive", "repaired", "rolled_back"] | None = None
    splice: pb.Splice | None = None
    failed_splices: list[pb.Splice] = field(default_factory=list)
    unlearned: bytes = b""
    unlearnings: int = 0
    entries: list[int] = field(default_factory=list)
    audits: list[int] = field(default_factory=list)
    clean_round: int | None = None

    @property
    def stands_without_audit(self) -> bool:
        """Whether the suspect is kept if its audit cannot tell."""
        return self.cause == "audit" or bool(self.explained)


class IncidentLog:
    """Opens and closes incidents, and applies their outcomes to the lineage and the suspects.

    Attributes:
        failures: What went wrong since the last round that was accepted.
    """

    def __init__(self, lineage: Lineage, suspects: Suspects) -> None:
        self._lineage, self._suspects = lineage, suspects
        self.incidents: list[Incident] = []
        self.failures: list[Failure] = []

    @property
    def open(self) -> Incident | None:
        return self.incidents[-1] if self.incidents and not self.incidents[-1].outcome else None

    def after_scan(
        self,
        model: CertifiedModel,
        outcome: pb.RoundOutcome,
        explained: bool | None,
        rules: Rules,
        *,
        audits: bool,
    ) -> None:
        """Accept a round's model, hold it for an audit, or reject it."""
        if outcome.verdict == pb.CLEAN:
            self._accept(model)
            return
        ruined = outcome.verdict == pb.RUINED
        self.incidents.append(
            Incident(model.round, "ruined" if ruined else "alarm", model, explained)
        )
        if ruined:
            self._reject_suspect("ruined", rules)
        elif not audits:
            self._without_audit(rules)

    def restart(self, rules: Rules, *, audits: bool) -> None:
        """Judge the open incident again. One detector cannot repair what another has found."""
        incident = self.incidents[-1]
        if not audits and incident.labels:
            self._roll_back(self._lineage.last_audited.round, rules)
        elif not audits:
            self._without_audit(rules)
        else:
            self.incidents[-1] = Incident(
                incident.round,
                incident.cause,
                incident.suspect,
                incident.explained,
                entries=incident.entries,
            )

    def after_audit(self, entry: pb.Entry, round_number: int, rules: Rules) -> None:
        """Act on the audit of a suspect or, with no incident open, of the working model."""
        verdict, lineage = entry.audit.verdict, self._lineage
        if not self.open:
            if verdict == pb.CLEAN:
                lineage.adopt(CertifiedModel(lineage.working.round, entry.audit.model, True))
                return
            self.incidents.append(Incident(round_number, "audit", lineage.models.pop()))
        incident = self.incidents[-1]
        incident.audits.append(entry.height)
        if verdict == pb.CLEAN and incident.explained is False:
            # Not every attack has a trigger that an audit can find.
            self._reject_suspect("outgrown", rules)
            self._set_aside([incident.suspect], rules)
        elif verdict == pb.CLEAN:
            self._accept(CertifiedModel(incident.round, entry.audit.model, audited=True))
            incident.outcome = "cleared"
        elif verdict == pb.BACKDOOR:
            incident.labels, incident.stage = tuple(entry.audit.labels), Step.REMEDY
        elif verdict == pb.RUINED:
            self._reject_suspect("ruined", rules)
        else:
            self._after_split_audit(entry, rules)

    def after_remedy(self, remedy: pb.Remedy, rules: Rules) -> None:
        """Start the repair that the members chose, or roll back if they found none."""
        incident, base = self.incidents[-1], remedy.splice.base
        if incident.clean_round is None:
            self._blame_since(base, "backdoor", rules)
        if remedy.unlearn:
            incident.stage, incident.unlearnings = Step.UNLEARN, incident.unlearnings + 1
        elif remedy.splice.cut:
            incident.stage, incident.splice = Step.CONFIRM, remedy.splice
        else:
            chosen = remedy.HasField("splice")
            self._roll_back(base if chosen else self._lineage.last_audited.round, rules)

    def after_unlearning(self, outcome: pb.RoundOutcome | None) -> None:
        """Send the unlearned model to its audit. `outcome` is None if the attempt was void."""
        incident = self.incidents[-1]
        if outcome is None or outcome.verdict == pb.RUINED:
            incident.stage = Step.REMEDY
        else:
            incident.stage, incident.unlearned = Step.CONFIRM, outcome.model

    def after_confirmation(self, entry: pb.Entry, rules: Rules) -> None:
        """Accept a repair that a majority found clean, and otherwise try another."""
        incident, audit = self.incidents[-1], entry.audit
        incident.audits.append(entry.height)
        if audit.verdict == pb.CLEAN:
            clean_round = incident.splice.base if incident.splice else incident.clean_round or 0
            self._lineage.drop_after(clean_round)
            self._lineage.adopt(CertifiedModel(incident.round, audit.model, audited=True))
            incident.outcome = "repaired"
            if not rules.repairs_count_as_failures:
                self.failures.clear()
            return
        if audit.verdict in (pb.INCONCLUSIVE, pb.DISPUTED) and audit.model:
            self._set_aside([CertifiedModel(incident.round, audit.model)], rules)
        incident.stage = Step.REMEDY
        if incident.unlearned:
            incident.unlearned = b""
            return
        assert incident.splice
        incident.failed_splices.append(incident.splice)
        if len(incident.failed_splices) >= MAX_SPLICES:
            self._roll_back(incident.splice.base, rules)

    def after_void(self, void: pb.Void, round_number: int) -> None:
        """Count an attempt at a round that came to nothing."""
        if void.suspected:
            self.failures.append(Failure("unreadable", round_number, tuple(void.suspected)))
        elif void.spoiled:
            self.failures.append(Failure("spoiled", round_number))
        elif void.flagged:
            self.failures.append(Failure("flagged", round_number, tuple(void.flagged)))
        elif void.absent:
            self.failures.append(Failure("absent", round_number, tuple(void.absent)))
        else:
            self.failures.append(Failure("disagreement", round_number))

    def _after_split_audit(self, entry: pb.Entry, rules: Rules) -> None:
        """With no majority, the audit adds nothing to the scan and the declarations.

        The exception is a dispute. Half the roster is more than can be dishonest, so the run does
        not build on a model that they reject.
        """
        incident, lineage = self.incidents[-1], self._lineage
        incident.objectors, clean = tallies.objectors(entry), tallies.votes(entry).get("clean", ())
        incident.contested = len(incident.objectors) >= max(1, len(clean))
        scan_stands = rules.keeps_undecided_models and entry.audit.verdict != pb.DISPUTED
        if scan_stands and incident.stands_without_audit:
            self._accept(incident.suspect)
            lineage.set_undecided(True)
            incident.outcome = "inconclusive"
            return
        self.failures.append(Failure("no_majority", incident.round))
        self._roll_back((lineage.working if scan_stands else lineage.last_audited).round, rules)
        self._set_aside([incident.suspect], rules)

    def _without_audit(self, rules: Rules) -> None:
        incident = self.incidents[-1]
        if incident.explained:
            self._accept(incident.suspect)
            incident.outcome = "cleared"
        else:
            self._reject_suspect("alarm", rules)
            # An alarm may only mean that too few members called the round clean.
            self._set_aside([incident.suspect], rules)

    def _accept(self, model: CertifiedModel) -> None:
        self._lineage.adopt(model)
        self.failures.clear()

    def _reject_suspect(self, cause: FailureCause, rules: Rules) -> None:
        """Go on from the working model, which the suspect has not replaced."""
        self._blame_since(self._lineage.working.round, cause, rules)
        self._lineage.drop_after(self._lineage.working.round)
        self.incidents[-1].outcome = "rolled_back"

    def _blame_since(self, clean_round: int, cause: FailureCause, rules: Rules) -> None:
        """Record that the rounds since `clean_round` are lost."""
        incident, cohorts = self.incidents[-1], self._lineage.cohorts
        incident.clean_round = clean_round
        rounds = range(clean_round + 1, incident.round + 1)
        if rules.suspects_whole_cohorts:
            self._suspects.were_present([cohorts[n] for n in rounds if n in cohorts])
        self.failures.append(Failure(cause, incident.round, cohorts.get(incident.round, ())))

    def _roll_back(self, round_number: int, rules: Rules) -> None:
        self._set_aside(self._lineage.drop_after(round_number), rules)
        self.incidents[-1].outcome = "rolled_back"

    def _set_aside(self, models: list[CertifiedModel], rules: Rules) -> None:
        if rules.keeps_undecided_models:
            self._lineage.set_aside += models
