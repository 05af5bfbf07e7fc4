"""From a charter's settings and a sample of the updates to the set whose uploads are summed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fedwarden.common.config.settings import Guard, Screening
from fedwarden.common.screening import hardened, published
from fedwarden.common.screening.result import Floats, Indices, Rule, UpdateMatrix

OVERSIZE = 3  # Times the median norm. A ciphertext cannot be clipped, only left out.
# Robust deviations that honest updates recorded in the lab seldom passed.
SECOND_LOOK: dict[Guard, float] = {"size": 9, "peaks": 18, "collusion": 9}
# Honest scores by these guards swing from round to round, and a faint attacker's stay high.
# So a member's record grows by as much as their sum is over the usual, and shrinks if it is under.
RECORDED: set[Guard] = {"peaks", "collusion"}
USUAL_SCORE, BAD_RECORD, WORST_RECORD = 4, 6, 20
# Honest scores also spike, and the rule deals with that round. One spike must not bar a member.
LARGEST_RISE = BAD_RECORD
# The model stops learning a barred member's data, which raises its scores. A larger allowance for
# that would let faint attackers back in too.
BARRED_ALLOWANCE = 1


def rule(settings: Screening) -> Rule:
    """The built-in rule that a charter names."""
    if settings.rule == "multi_krum":
        return published.multi_krum
    if not settings.hardened:
        return {"alignins": published.alignins, "scope": published.scope}[settings.rule]  # type: ignore[return-value]
    chosen = {"alignins": hardened.alignins, "scope": hardened.scope}[settings.rule]
    return partial(chosen, guards=settings.guards)


def records(
    earlier: Sequence[int], updates: Floats, model: Floats, weights: Floats, settings: Screening
) -> list[int]:
    """Each member's record, with this round's sample added. Only hardened rules keep one."""
    matrix, guards = UpdateMatrix(updates, model, weights), sorted(RECORDED & set(settings.guards))
    guarded = guards and settings.hardened and settings.rule in ("alignins", "scope")
    if not guarded or len(matrix) < 3:
        return [0] * len(earlier)
    scores = matrix.result([], np.sum(hardened.guard_scores(matrix, guards), axis=0)).scores
    usual = USUAL_SCORE + BARRED_ALLOWANCE * (np.asarray(earlier) > BAD_RECORD)
    rises = np.minimum(np.rint(np.nan_to_num(scores, posinf=0)) - usual, LARGEST_RISE)
    return list(map(int, (rises + earlier).clip(0, WORST_RECORD)))


def select(
    screen: Callable[[Floats, Floats, Floats], Any],
    updates: Floats,
    model: Floats,
    weights: Floats,
    minimum: int,
    record: Sequence[int] = (0,),
) -> Indices:
    """The indices that `screen` keeps, topped up by score to `minimum`.

    Oversized updates are left out, and so are members with a bad `record`. A rule's result needs
    only `kept`. Without `scores`, the smallest updates top the set up.
    """
    result, norms = screen(updates, model, weights), np.linalg.norm(updates, axis=1)
    # A site with more data trains on more batches, so an update is oversized only beyond that.
    relative = norms / np.clip(weights / np.median(weights), 1, hardened.MAX_WEIGHT_RATIO)
    # Most members are honest, so the better half is never barred for its record.
    barred = np.asarray(record) > max(BAD_RECORD, np.median(record))
    barred = barred | (relative > OVERSIZE * np.median(norms))
    passed = np.zeros(len(updates), bool)
    passed[np.asarray(list(result.kept), np.intp)] = True
    passed &= ~barred
    order = np.lexsort((getattr(result, "scores", norms), barred, ~passed))
    return np.sort(order[: max(minimum, int(passed.sum()))])


def far_out(updates: Floats, model: Floats, weights: Floats, guards: Sequence[Guard]) -> Indices:
    """The updates whose opened samples are far out of line, the furthest first.

    A member that fails here costs the round, so the limits are looser than the rule's.
    """
    matrix = UpdateMatrix(updates, model, weights)
    if len(matrix) < 3 or not guards:
        return np.empty(0, np.intp)
    limits = np.array([[SECOND_LOOK[guard]] for guard in guards])
    excess = (hardened.guard_scores(matrix, guards) / limits).max(0)
    return matrix.result(np.argsort(-excess, kind="stable")[: (excess > 1).sum()], excess).kept
