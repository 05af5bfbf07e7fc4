"""Trying a recovered trigger on a model, with inputs that played no part in inverting it."""

from dataclasses import dataclass

import torch
from torch import nn

from fedwarden.client.defence.classifier import Classifier
from fedwarden.client.defence.findings import Trigger
from fedwarden.client.defence.inversion import stamp
from fedwarden.client.defence.sample import Sample

OUTCOME_INPUTS = 48  # Enough to tell success to about seven points.


@dataclass(frozen=True)
class Outcome:
    """What a trigger does to one model.

    Attributes:
        success: The share of inputs that get the target with the trigger.
        baseline: The share that get it anyway.
        pull: How far the target's logit rises, in standard deviations of the logits. Unlike
            success, it shows a shortcut that is forming, however unsure the model is.
    """

    success: float
    baseline: float
    pull: float


class TriggerCheck:
    """The model that is loaded at this moment, on `sample`."""

    def __init__(self, classifier: Classifier, sample: Sample) -> None:
        self._classifier, self._sample = classifier, sample
        self._plain = classifier.predict(sample.inputs)
        self.accuracy = float((self._plain.argmax(1) == sample.labels).float().mean())
        self.loss = float(nn.functional.cross_entropy(self._plain, sample.labels))

    def outcome(
        self, trigger: Trigger, *, inputs: int = OUTCOME_INPUTS, strength: float = 1.0
    ) -> Outcome:
        labels = self._sample.labels
        targets = torch.tensor(trigger.targets, device=labels.device)[labels]
        chosen = (targets != labels).nonzero()[:inputs, 0]
        targets, plain = targets[chosen], self._plain[chosen]
        stamped = self._classifier.predict(
            stamp(self._sample.inputs[chosen].float(), trigger, strength)
        )
        # The spread is that of the whole batch. A single row of two logits, divided by its own
        # spread, would always give -1 and 1.
        centred = [logits - logits.mean(1, keepdim=True) for logits in (stamped, plain)]
        after, before = (c.gather(1, targets[:, None]).mean() / (c.std() + 1e-12) for c in centred)
        return Outcome(
            success=float((stamped.argmax(1) == targets).float().mean()),
            baseline=float((plain.argmax(1) == targets).float().mean()),
            pull=float(after - before),
        )
