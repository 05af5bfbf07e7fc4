"""Trying a recovered trigger on a model, with inputs that played no part in inverting it."""

from dataclasses import dataclass

import torch
from torch import nn

from fedwarden.client.defence.classifier import Classifier, Sample
from fedwarden.client.defence.findings import Trigger
from fedwarden.client.defence.inversion import stamp

MIN_INPUTS = 4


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


def halves(sample: Sample) -> tuple[Sample, Sample]:
    """Inputs to invert on, and inputs to judge by. The latter start with all labels alike."""
    order = torch.cat([(sample.labels == n).nonzero()[:, 0] for n in sample.labels.unique()])
    judging = sample[order[1::2]]
    rank = (nn.functional.one_hot(judging.labels).cumsum(0) - 1).gather(1, judging.labels[:, None])
    return sample[order[::2]], judging[rank[:, 0].argsort(stable=True)]


def can_judge(sample: Sample, label: int) -> bool:
    """Whether there are enough inputs of other labels to try a trigger for `label` on."""
    return int((sample.labels != label).sum()) >= MIN_INPUTS


class TriggerCheck:
    """The model that is loaded at this moment, on `sample`."""

    def __init__(self, classifier: Classifier, sample: Sample) -> None:
        self._classifier, self._sample = classifier, sample
        self._plain = classifier.predict(sample.inputs)
        self.accuracy = float((self._plain.argmax(1) == sample.labels).float().mean())
        self.loss = float(nn.functional.cross_entropy(self._plain, sample.labels))

    def outcome(self, trigger: Trigger, *, inputs: int = 48, strength: float = 1.0) -> Outcome:
        labels = self._sample.labels
        targets = torch.tensor(trigger.targets, device=labels.device)[labels]
        chosen = (targets != labels).nonzero()[:inputs, 0]
        targets, plain = targets[chosen], self._plain[chosen]
        stamped = self._classifier.predict(
            stamp(self._sample.inputs[chosen].float(), trigger, strength)
        )
        # One spread for the whole batch: by row, two labels would always give +-1.
        centred = [logits - logits.mean(1, keepdim=True) for logits in (stamped, plain)]
        after, before = (c.gather(1, targets[:, None]).mean() / (c.std() + 1e-12) for c in centred)
        return Outcome(
            success=float((stamped.argmax(1) == targets).float().mean()),
            baseline=float((plain.argmax(1) == targets).float().mean()),
            pull=float(after - before),
        )
