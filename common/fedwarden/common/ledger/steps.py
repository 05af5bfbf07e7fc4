"""The kinds of step. A run is a sequence of steps, and each ends in one certified entry."""

from enum import Enum


class Step(Enum):
    KEY = "key"  # A member deals a new group secret.
    START = "start"  # The members agree on the starting model, and claim their weights.
    VOUCH = "vouch"  # A claim is outsized, and only the admin's next charter can follow.
    ROUND = "round"  # The members train and declare their updates, which fixes a cohort.
    SUM = "sum"  # That cohort's updates are summed and checked.
    INSPECT = "inspect"  # Each member's share of a signed sum is measured along one vector.
    AUDIT = "audit"  # The members look for a backdoor.
    REMEDY = "remedy"  # They choose how to remove one.
    UNLEARN = "unlearn"  # As ROUND, training against its trigger.
    CONFIRM = "confirm"  # They audit the repair.
    DIRECTION = "direction"  # As ROUND, for the direction in which the backdoor grows.
    REPEAT = "repeat"  # As ROUND, for the suspect round's stored updates.
    FINISHED = "finished"
    HALTED = "halted"


DECLARING = (Step.ROUND, Step.UNLEARN, Step.DIRECTION, Step.REPEAT)  # Each is followed by a SUM.
TRAINING = (Step.ROUND, Step.UNLEARN)  # Those whose sum changes the model.
