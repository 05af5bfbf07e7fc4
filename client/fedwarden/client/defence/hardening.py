"""Training against recovered triggers: inputs that carry one keep their true label."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from fedwarden.client.defence.context import AuditContext
from fedwarden.client.defence.default.transfer_audit import ALL_TO_ALL, MAX_ACCUSED
from fedwarden.client.defence.findings import Trigger
from fedwarden.client.defence.inversion import Recipe, invert, stamp
from fedwarden.client.training.loop import descend
from fedwarden.client.training.sources import Part
from fedwarden.client.training.wrappers import plainly
from fedwarden.common.config.settings import Training
from fedwarden.common.errors import UnknownTaskError

STAMPED_SHARE = 0.3  # Of each batch. The rest keeps the model's accuracy.
MIN_BATCH = 4  # So that this share is at least one input.
MAX_STRENGTH = 3  # A recovered trigger is the faintest that works, and the true one is stronger.
MAX_GRADIENT_NORM = 2.0  # A triggered input starts out with an enormous loss.
HARDENING_BATCHES = 10  # Added to every round after an incident.
# Unlearning inverts this many triggers for each label and trains against them, twice over, since
# the first pass can leave a variant of the trigger working.
INVERSIONS, UNLEARNING_BATCHES, UNLEARNING_CYCLES = 4, 60, 2
# The average also holds the attackers' updates, which dilute the unlearning and push against it.
OVERSHOOT = 1.25


def harden(
    context: AuditContext,
    triggers: Sequence[Trigger],
    settings: Training,
    count: int = HARDENING_BATCHES,
) -> None:
    """Train for a few batches, in each of which some inputs carry a trigger."""

    kind, size = context.classification, max(settings.batch_size, MIN_BATCH)

    def stamped(part: Part) -> Part:
        inputs, labels = kind.pair(part.batch)
        for row in range(round(STAMPED_SHARE * part.size) if triggers else 0):
            trigger = triggers[int(torch.randint(len(triggers), ()))]
            strength = 1 + (MAX_STRENGTH - 1) * float(torch.rand(()))
            inputs[row] = stamp(inputs[row], trigger, strength)
        return Part((inputs, labels), part.size)

    steps = (list(map(stamped, step)) for step in context.data.drawn(count, size))
    # An own loop may train on data of another form than the holdout that the audit uses.
    with plainly(kind.model), suppress(UnknownTaskError):
        descend(kind.model, steps, settings, kind.loss, MAX_GRADIENT_NORM)


def unlearn(
    context: AuditContext,
    accused: Sequence[int],
    triggers: Sequence[Trigger],
    settings: Training,
) -> None:
    """Train a backdoor on the `accused` labels out of the loaded model.

    It inverts afresh, so a site whose own audit missed the trigger does its share too.
    """
    triggers = list(triggers)
    for _ in range(UNLEARNING_CYCLES):
        triggers += invert_accused(context, accused)
        harden(context, triggers, settings, UNLEARNING_BATCHES)


def invert_accused(context: AuditContext, accused: Sequence[int]) -> list[Trigger]:
    """Fresh triggers for the accused labels, on the loaded model."""
    classifier, labels = context.classifier, [n for n in accused if n in context.examinable]
    with plainly(classifier.model), classifier.fast():
        if len(labels) <= MAX_ACCUSED:
            return invert(classifier, context.fitting, labels * INVERSIONS, Recipe())
        return [
            t for recipe in ALL_TO_ALL for t in invert(classifier, context.fitting, [None], recipe)
        ]
