"""From a charter's settings and a sample of the updates to the set whose uploads are summed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fedwarden.common.config.settings import Guard, Screening
from fedwarden.common.screening import hardened, published
from fedwarden.common.screening.result import Floats, Indices, Rule

OVERSIZE = 3  # Times the median norm. A ciphertext cannot be clipped, only left out.
# Robust deviations that honest updates recorded in the lab seldom passed.
SECOND_LOOK: dict[Guard, float] = {"size": 6, "peaks": 14, "collusion": 4.5}


def rule(settings: Screening) -> Rule:
    """The built-in rule that a charter names."""
    if settings.rule == "multi_krum":
        return published.multi_krum
    if not settings.hardened:
        return {"alignins": published.alignins, "scope": published.scope}[settings.rule]  # type: ignore[return-value]
    chosen = {"alignins": hardened.alignins, "scope": hardened.scope}[settings.rule]
    return partial(chosen, guards=settings.guards)


def select(
    screen: Callable[[Floats, Floats, Floats], Any],
    updates: Floats,
    model: Floats,
    weights: Floats,
    minimum: int,
) -> Indices:
    """The indices that `screen` keeps, less oversized updates, topped up by score to `minimum`.

    A rule's result needs only `kept`. Without `scores`, the smallest updates top the set up.
    """
    result, norms = screen(updates, model, weights), np.linalg.norm(updates, axis=1)
    # A site with more data trains on more batches, so an update is oversized only beyond that.
    relative = norms / np.clip(weights / np.median(weights), 1, hardened.MAX_WEIGHT_RATIO)
    oversized = relative > OVERSIZE * np.median(norms)
    passed = np.zeros(len(updates), bool)
    passed[np.asarray(list(result.kept), np.intp)] = True
    passed &= ~oversized
    order = np.lexsort((getattr(result, "scores", norms), oversized, ~passed))
    return np.sort(order[: max(minimum, int(passed.sum()))])


def flag(updates: Floats, model: Floats, weights: Floats, settings: Screening) -> Indices:
    """The updates whose opened samples are far out of line, although their first ones passed.

    A member that fails here costs the round, so the limit is looser than the rule's.
    """
    excess = np.zeros(len(updates))
    for guard in settings.guards:
        scores, limit = hardened.guard_scores(updates, model, weights, [guard]), SECOND_LOOK[guard]
        if guard == "collusion" and scores.max() > limit:  # One colluder shows that there are more.
            limit = hardened.THRESHOLD
        excess = np.maximum(excess, scores / limit)
    worst = np.argsort(-excess, kind="stable")[: (len(updates) - 1) // 2]
    return np.sort(worst[excess[worst] > 1])
