"""Counting reports, so that the coordinator gains nothing by choosing which of them to show."""

from collections import Counter
from collections.abc import Hashable, Iterable

from fedwarden.common.ledger.history import History


class UndecidedError(Exception):
    """It takes more reports to decide this step."""


class Count:
    """The majorities among `reports` members who have reported.

    Attributes:
        missing: The active members who have not.
    """

    def __init__(self, history: History, reports: int) -> None:
        self.needed, self._waits = history.members.majority, history.charter.run.waits
        self.missing = len(history.members.active) - reports
        if reports < self.needed:
            raise UndecidedError

    def majority[Value: Hashable](self, votes: Iterable[Value]) -> Value | None:
        return next((v for v, count in Counter(votes).items() if count >= self.needed), None)

    def await_if_close(self, votes: Iterable[Hashable], needed: int | None = None) -> None:
        """Leave the step undecided if the missing reports could carry one of these votes.

        Honest members who agree are a majority, so no choice of evidence can hide their verdict.
        """
        if self._waits and self.could_carry(votes, self.missing, needed):
            raise UndecidedError

    def could_carry(self, votes: Iterable[Hashable], more: int, needed: int | None = None) -> bool:
        """Whether so many more reports could give one of these votes the count that it lacks."""
        needed = needed or self.needed
        return any(count < needed <= count + more for count in Counter(votes).values())
