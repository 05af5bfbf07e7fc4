"""The direction in which a confirmed backdoor grows, as one site's data shows it."""

from collections.abc import Sequence
from itertools import cycle

import torch
from torch import nn

from fedwarden.client.defence import hardening
from fedwarden.client.defence.context import AuditContext
from fedwarden.client.defence.findings import Trigger
from fedwarden.client.defence.inversion import stamp

STRENGTHS = 1, 2, 3  # A recovered trigger is the faintest that works, and the true one is stronger.


def step_along_backdoor(
    context: AuditContext, accused: Sequence[int], triggers: Sequence[Trigger]
) -> None:
    """Move the loaded model by one unit, the way that makes the triggers work better."""
    classifier, sample = context.classifier, context.classifier.sample
    triggers = [*triggers, *hardening.invert_accused(context, accused)]
    parameters = [p for p in classifier.model.eval().parameters() if p.requires_grad]
    for start in range(0, len(sample) if triggers else 0, classifier.batch):
        batch = sample[start : start + classifier.batch]
        inputs = batch.inputs.float()
        chosen = [triggers[n % len(triggers)] for n in range(len(batch))]
        stamped = map(stamp, inputs, chosen, cycle(STRENGTHS))
        targets = [t.targets[label] for t, label in zip(chosen, batch.labels.tolist(), strict=True)]
        # What the trigger adds to its target's lead over the true label. A loss on triggered inputs
        # alone would also grow with the update of an honest site that holds mostly the target.
        gains = classifier.logits(torch.stack(list(stamped))) - classifier.logits(inputs)
        rows = torch.arange(len(batch))
        (gains[rows, targets] - gains[rows, batch.labels]).sum().backward()
    gradients = {p: p.grad for p in parameters if p.grad is not None}
    length = float(nn.utils.get_total_norm(gradients.values()))
    with torch.no_grad():
        for parameter, gradient in gradients.items():
            parameter.add_(gradient / (length or 1))
