"""From a charter's settings and a sample of the updates to the set whose uploads are summed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fedwarden.common.config.settings import Screening
from fedwarden.common.screening import hardened, published
from fedwarden.common.screening.result import Floats, Indices, Rule

OVERSIZE = 3  # Times the median norm. A ciphertext cannot be clipped, only left out.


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
