"""The default splice search: which cuts remove a recovered trigger and keep the accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedwarden.client.defence.context import AuditContext
from fedwarden.client.defence.findings import CurvePoint, Trigger
from fedwarden.client.model.checkpoint import Checkpoint
from fedwarden.client.protocol.interfaces import Reference

INPUTS = 128  # That each trigger is tried on.
MAX_CUTS = 16  # In a deeper model, the cuts that are tried are evenly spaced.
SEARCHED_BASES = 2  # The newest clean models that cuts are tried over. Older ones count whole.
# An earlier model is clean if the trigger's success on it is at most this share of the way from
# the cleanest one's to the suspect's, and at most half of the suspect's.
BASE_TOLERANCE = 0.25
# A splice is accepted if it is no worse than its base, within these.
SUCCESS_TOLERANCE = 0.03
PULL_TOLERANCE = 0.2  # A share of the way from the base's pull to the suspect's.
ACCURACY_TOLERANCE = 0.01
LOSS_FACTOR, LOSS_TOLERANCE = 1.02, 0.01


@dataclass(frozen=True)
class _Result:
    success: float
    pull: float
    accuracy: float
    loss: float


def search(
    context: AuditContext,
    model: Checkpoint,
    references: Sequence[Reference],
    triggers: Sequence[Trigger],
) -> list[CurvePoint]:
    """Try cuts over the newest clean bases. Cut 0 of a base is that base itself."""

    def measure(checkpoint: Checkpoint) -> _Result:
        check = context.check(checkpoint)
        outcomes = [check.outcome(trigger, inputs=INPUTS) for trigger in triggers]
        success, pull = max(o.success for o in outcomes), max(o.pull for o in outcomes)
        return _Result(success, pull, check.accuracy, check.loss)

    def point(base: Reference, cut: int, result: _Result, accepted: bool) -> CurvePoint:
        return CurvePoint(
            base=base.round,
            cut=cut,
            success=result.success,
            accuracy=result.accuracy,
            accepted=accepted,
        )

    suspect = measure(model)
    results = [(base, measure(base.model)) for base in references]
    floor = min((result.success for base, result in results if base.round), default=0)
    ceiling = min(floor + BASE_TOLERANCE * (suspect.success - floor), suspect.success / 2)
    layers = model.layout.layers
    cuts = (
        np.unique(np.linspace(1, layers - 1, MAX_CUTS).astype(int)).tolist() if layers > 1 else []
    )
    curve, searched = [], 0
    for base, clean in results:
        # The starting model cannot hold a backdoor, and has no training to splice with.
        usable = base.round == 0 or clean.success <= ceiling
        if usable and base.round and searched < SEARCHED_BASES:
            searched += 1
            curve.append(point(base, layers, suspect, accepted=False))
            for cut in reversed(cuts):
                result = measure(model.splice(base.model, cut))
                curve.append(point(base, cut, result, _as_good(result, clean, suspect)))
        curve.append(point(base, 0, clean, usable))
    return curve


def _as_good(spliced: _Result, clean: _Result, suspect: _Result) -> bool:
    return (
        spliced.success <= clean.success + SUCCESS_TOLERANCE
        and spliced.pull <= clean.pull + PULL_TOLERANCE * (suspect.pull - clean.pull)
        and spliced.accuracy >= clean.accuracy - ACCURACY_TOLERANCE
        and spliced.loss <= clean.loss * LOSS_FACTOR + LOSS_TOLERANCE
    )
