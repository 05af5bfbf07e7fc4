"""The kinds of step. A run is a sequence of steps, and each ends in one certified entry."""

from enum import Enum


class Step(Enum):
    KEY = "key"  # A member deals a new group secret.
    START = "start"  # The members agree on the starting model.
    ROUND = "round"  # One attempt at a round of training.
    AUDIT = "audit"  # The members look for a backdoor.
    REMEDY = "remedy"  # They choose how to remove one.
    UNLEARN = "unlearn"  # A round of training against its trigger.
    CONFIRM = "confirm"  # They audit the repair.
    FINISHED = "finished"
    HALTED = "halted"
