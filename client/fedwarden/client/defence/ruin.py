"""The check that every profile makes of each round: does the model still work at all?"""

import math

from fedwarden.client.defence.findings import Finding
from fedwarden.client.model.quality import Quality

# Accuracy must fall by half and by this much, so that noise on a poor model does not count.
RUINOUS_DROP = 0.25


def check(before: Quality, after: Quality) -> Finding | None:
    """A verdict of ruined, given the results on the same examples before and after a round."""
    if math.isfinite(before.loss) and not math.isfinite(after.loss):
        return Finding(verdict="ruined", reason="the model gives NaN or infinite outputs")
    if before.correct - after.correct > max(before.correct / 2, RUINOUS_DROP * before.examples):
        change = f"{before.correct / before.examples:.0%} to {after.correct / after.examples:.0%}"
        return Finding(verdict="ruined", reason=f"accuracy fell from {change}")
    return None
