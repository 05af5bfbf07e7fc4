"""Where the run stands with its sums: the open cohort, repeats, inspections and enquiries."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from fedwarden.common.ledger.bounds import Bounds
from fedwarden.common.ledger.cohort import Cohort
from fedwarden.common.ledger.steps import Step
from fedwarden.proto.v1 import ledger_pb2 as pb

# An inspection shows one number about each update. Without a confirmed backdoor, a run allows this
# many that convict nobody.
MAX_FRUITLESS_ENQUIRIES = 3
MAX_DOUBLINGS = 20  # A million rounds is for good.
RECENT_ROUNDS = 5
# A sum has outgrown its declarations once its coherence is this many times any recent round's.
# Honest sites' updates often fall into line by half as much again from one round to the next.
OUTGROWN = 2
LONG_STRIDE = 3  # Times the typical norm. Honest updates seldom pass it.


@dataclass
class Enquiry:
    """A look at the stored updates of a round that went wrong.

    Attributes:
        cohort: That round's.
        suspect: The digest of a backdoored model. The members then first work out the direction in
            which its backdoor grows. Without one, each update is measured along the sum.
        direction: The digest of that vector, once it is summed.
    """

    cohort: Cohort
    suspect: bytes = b""
    direction: bytes = b""

    @property
    def stage(self) -> Step:
        return Step.DIRECTION if self.suspect and not self.direction else Step.REPEAT


class Sums:
    """What the ledger has fixed about the sum under way, and about those before it.

    Attributes:
        cohort: The one whose sum or inspection is under way.
        inspection: What a majority found wrong with its sum, or wants to know about it.
        repeat: A cohort whose attempt came to nothing. The next has the same members and updates.
        last_round, last_coherence: Of the last round that gave a model.
        generation: Counts the times that stored updates were given up, to be trained again.
        openings: For each model, the screened cohorts that have started from it.
        records: What screening holds against each member, from earlier rounds.
    """

    def __init__(self) -> None:
        self.cohort: Cohort | None = None
        self.inspection: pb.Inspection | None = None
        self.repeat: Cohort | None = None
        self.last_round: Cohort | None = None
        self.last_coherence = 0.0
        self.enquiry: Enquiry | None = None
        self.generation = 0
        self.openings: Counter[bytes] = Counter()
        self.records: defaultdict[str, int] = defaultdict(int)
        self.bounds = Bounds()
        self._spoiled, self._signed_until, self._fruitless = 0, -1, 0
        self._coherences: list[float] = []
        self._last_accepted: Cohort | None = None
        self._longest: dict[
            str, float
        ] = {}  # The most that each has declared in an accepted round.

    @property
    def open(self) -> Cohort:
        assert self.cohort
        return self.cohort

    def signs(self, round_number: int) -> bool:
        """Whether sums are signed once so many rounds are over."""
        return round_number <= self._signed_until

    def spoiled(self, round_number: int) -> None:
        """Sign the next sums, for twice as long each time. Otherwise spoiling would be free."""
        self._signed_until = round_number + 2 ** min(self._spoiled, MAX_DOUBLINGS)
        self._spoiled += 1

    def close(self, *, repeat: bool = False) -> Cohort:
        """End the open attempt."""
        cohort, self.cohort, self.inspection = self.open, None, None
        self.repeat = cohort if repeat else None
        return cohort

    def start_afresh(self) -> None:
        """Give up the present work. With the same updates, a new cohort would show who changed."""
        self.generation += bool(self.cohort or self.repeat)
        self.cohort = self.inspection = self.repeat = self.enquiry = None

    def outgrown(self) -> bool:
        """Whether the last round's sum is longer than its declarations explain.

        When every site moves further, as in a warm-up, the declared norms grow with the sum. When
        they jump, as at a restart of the learning rate, the earlier rounds are no guide. One
        member that declares far more than the rest explains nothing, unless it has come near that
        before: its own schedule may restart in another round than theirs.
        """
        cohort, last = self.last_round, self._last_accepted
        if not cohort or not last:
            return False
        for name in self._longest.keys() & cohort.members:
            usual = max(LONG_STRIDE, OUTGROWN * last.stride(name) if name in last.members else 0)
            if (
                cohort.stride(name) > usual
                and cohort.declared(name) > OUTGROWN * self._longest[name]
            ):
                return True
        if min(cohort.typical.values()) > OUTGROWN * min(last.typical.values()):
            return False
        usual = max(cohort.chance_coherence, *self._coherences)
        return self.last_coherence > OUTGROWN * usual

    def accept_last_round(self) -> None:
        """Its model has been adopted, so later sums are judged against it."""
        if not (cohort := self.last_round):
            return
        self._last_accepted = cohort
        for name in cohort.members:
            # Declaring costs nothing, so only as much counts as the others make credible.
            credible = min(cohort.declared(name), OUTGROWN * cohort.typical[name])
            self._longest[name] = max(self._longest.get(name, 0), credible)
        self._coherences = [*self._coherences, self.last_coherence][-RECENT_ROUNDS:]

    def enquire(self, suspect: bytes = b"") -> None:
        """Open an enquiry into the last round."""
        if self.last_round and (suspect or self._fruitless < MAX_FRUITLESS_ENQUIRIES):
            self.enquiry = Enquiry(self.last_round, suspect)

    def end_enquiry(self, *, convicted: bool) -> None:
        assert self.enquiry
        self._fruitless += not (convicted or self.enquiry.suspect)
        self.enquiry = self.repeat = None
