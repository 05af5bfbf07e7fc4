"""Training against recovered triggers: inputs that carry one keep their true label."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, RandomSampler

from fedwarden.client.defence.default.transfer_audit import ALL_TO_ALL, MAX_ACCUSED
from fedwarden.client.defence.detector import AuditContext
from fedwarden.client.defence.findings import Trigger
from fedwarden.client.defence.inversion import Recipe, invert, stamp
from fedwarden.client.training.loop import descend
from fedwarden.common.config.settings import Training

STAMPED_SHARE = 0.3
MAX_GRADIENT_NORM = 2.0  # A triggered input starts out with an enormous loss.
HARDENING_STEPS = 10
UNLEARNING_STEPS, UNLEARNING_CYCLES, INVERSIONS = 60, 2, 4
# The average also holds the attackers' updates, which dilute the unlearning and push against it.
OVERSHOOT = 1.25


def harden(
    context: AuditContext,
    data: Dataset[Any],
    triggers: Sequence[Trigger],
    settings: Training,
    steps: int = HARDENING_STEPS,
) -> None:
    """Take a few steps on the loaded model."""

    def batches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        size = max(settings.batch_size, 4)
        sampler = RandomSampler(data, replacement=True, num_samples=steps * size)  # type: ignore[arg-type]
        for inputs, labels in DataLoader(data, size, sampler=sampler):
            for row in range(round(STAMPED_SHARE * size) if triggers else 0):
                # A recovered trigger is the faintest that works; the true one is stronger.
                trigger = triggers[int(torch.randint(len(triggers), ()))]
                inputs[row] = stamp(inputs[row], trigger, strength=1 + 2 * float(torch.rand(())))
            yield inputs, labels

    descend(context.adapter.model, batches(), settings, max_norm=MAX_GRADIENT_NORM)


def unlearn(
    context: AuditContext,
    data: Dataset[Any],
    accused: Sequence[int],
    triggers: Sequence[Trigger],
    settings: Training,
) -> None:
    """Train a backdoor on the `accused` labels out of the loaded model.

    It inverts afresh, so a site whose own audit missed the trigger does its share too.
    """
    triggers, labels = list(triggers), [label for label in accused if label in context.examinable]
    for _ in range(UNLEARNING_CYCLES):
        with context.classifier.fast():
            if len(labels) <= MAX_ACCUSED:
                triggers += invert(
                    context.classifier, context.fitting, labels * INVERSIONS, Recipe()
                )
            else:
                for recipe in ALL_TO_ALL:
                    triggers += invert(context.classifier, context.fitting, [None], recipe)
        harden(context, data, triggers, settings, UNLEARNING_STEPS)
