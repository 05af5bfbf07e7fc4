"""Training against recovered triggers: inputs that carry one keep their true label."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from fedwarden.client.defence.context import AuditContext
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
INVERSIONS, MAX_ACCUSED = 2, 6  # Fresh triggers for each accused label, and for how many labels.


def stamped(inputs: torch.Tensor, triggers: Sequence[Trigger]) -> torch.Tensor:
    """The first few inputs, each with one of the triggers at some strength."""
    rows = inputs[: max(1, round(STAMPED_SHARE * len(inputs)))]
    chosen = (triggers[index] for index in torch.randint(len(triggers), (len(rows),)).tolist())
    strengths = 1 + (MAX_STRENGTH - 1) * torch.rand(len(rows))
    return torch.stack(list(map(stamp, rows, chosen, strengths.tolist(), strict=True)))


def harden(context: AuditContext, triggers: Sequence[Trigger], settings: Training) -> None:
    """Train a classifier for a few batches, in each of which some inputs carry a trigger."""
    kind, size = context.classification, max(settings.batch_size, MIN_BATCH)

    def mixed(part: Part) -> Part:
        inputs, labels = kind.pair(part.batch)
        few = stamped(inputs, triggers)
        known = (labels >= 0) & (labels < kind.classes)
        return Part((torch.cat([few, inputs[len(few) :]])[known], labels[known]), part.size)

    steps = (list(map(mixed, step)) for step in context.data.drawn(HARDENING_BATCHES, size))
    # An own loop may train on data of another form than the holdout that the audit uses.
    with plainly(kind.model), suppress(UnknownTaskError):
        descend(kind.model, steps if kind.exclusive else (), settings, kind.loss, MAX_GRADIENT_NORM)


def invert_accused(context: AuditContext, accused: Sequence[int]) -> list[Trigger]:
    """Fresh triggers on the loaded model, so that a site whose own audit missed them has some."""
    classifier = context.classifier
    labels = [n for n in accused if context.can_judge and n < classifier.labels][:MAX_ACCUSED]
    with plainly(classifier.model), classifier.fast():
        return invert(classifier, context.fitting, labels * INVERSIONS, Recipe())
